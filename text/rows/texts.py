"""A user's file as one text, for calibration, for measuring quality and for probing the tokenizer.

The file is plain text, or rows of JSON in any form that `count` reads. Its name or its first row tells which.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from ...core.documents import read_user_text
from ...core.errors import UsageError
from ...core.tokenizer import Tokenizer
from ..chat.render import Chat, Message, Rejection, Renderer, reasoning_of
from .lines import Line, RowError, split_rows
from .request import Gap, Request, read_request

ROW_SUFFIXES = (".jsonl", ".ndjson", ".json")
# More than real tokenizers put in a token on average, so that a long text need not be read whole.
CHARACTERS_PER_TOKEN = 32
FIRST_READ_CHARACTERS = 1 << 20


def user_text(path: Path, tokenizer: Tokenizer | None, tokens: int | None = None) -> str:
    """All of the text, or enough of its start for so many `tokens`.

    Chats go through the tokenizer's template. Without a `tokenizer`, each message is a paragraph.
    """
    wanted = tokens and tokens * CHARACTERS_PER_TOKEN
    if not _holds_rows(path):
        return read_user_text(path, wanted)
    with ExitStack() as stack:
        write_chat: Callable[[Chat], str] = _as_paragraphs
        if tokenizer:
            renderer = stack.enter_context(Renderer(tokenizer.templates, tokenizer.special_tokens))
            write_chat = lambda chat: rendered_row(chat, renderer)  # noqa: E731
        texts, length = [], 0
        for number, request in user_rows(path, tokenizer):
            with blaming_line(path, number):
                text = _row_text(request, tokenizer, write_chat)
            texts.append(_without_half_pairs(text))
            length += len(text)
            if wanted and length >= wanted:
                break
    return "".join(texts)


def user_rows(path: Path, tokenizer: Tokenizer | None) -> Iterator[tuple[int, Request]]:
    """Each with the number of its line. A file of plain text has none."""
    for line in _rows(path) if _holds_rows(path) else ():
        with blaming_line(path, line.number):
            request = read_request(line.value(), len(tokenizer.definition.tokens) if tokenizer else 0)
        yield line.number, request


@contextmanager
def blaming_line(path: Path, number: int) -> Iterator[None]:
    try:
        yield
    except RowError as error:
        cause = f"{path.name}, line {number}: {error}."
        raise UsageError(_without_half_pairs(cause), "Fix or remove that line.") from None


def _holds_rows(path: Path) -> bool:
    if path.suffix.lower() in ROW_SUFFIXES:
        return True
    start = read_user_text(path, FIRST_READ_CHARACTERS)
    if not start.lstrip().startswith(("{", "[")):
        return False
    try:
        read_request(split_rows(start, path.name)[0].value(), 0)
    except (RowError, UsageError):
        return False
    return True


def _rows(path: Path) -> Iterator[Line]:
    """Ever longer starts of the file are read, so that a few rows of a large file cost little."""
    characters, given = FIRST_READ_CHARACTERS, 0
    while True:
        start = read_user_text(path, characters)
        lines = split_rows(start, path.name)
        if len(start) < characters:
            yield from lines[given:]
            return
        whole = lines[:-1]  # The last one may be cut.
        yield from whole[given:]
        characters, given = 4 * characters, len(whole)


def _row_text(request: Request, tokenizer: Tokenizer | None, write_chat: Callable[[Chat], str]) -> str:
    prompt, completion = request.prompt, request.completion
    if isinstance(prompt, Chat):
        return write_chat(whole_chat(prompt, request, tokenizer))
    if isinstance(completion, list):
        completion = _decoded(completion, tokenizer)
    if not isinstance(completion, str):
        completion = _words_of(completion)
    if isinstance(prompt, Gap):
        return f"{prompt.prefix}{completion}{prompt.suffix}\n\n"
    if isinstance(prompt, list):
        prompt = _decoded(prompt, tokenizer)
    return f"{prompt}{completion}\n\n"


def whole_chat(prompt: Chat, request: Request, tokenizer: Tokenizer | None) -> Chat:
    """With the row's completion as its last message."""
    completion = request.completion
    if isinstance(completion, list):
        completion = _decoded(completion, tokenizer)
    messages = list(prompt.messages)
    if not isinstance(completion, str):
        messages.append(completion)
    elif completion:
        messages.append({"role": "assistant", "content": completion})
    return replace(prompt, messages=messages, add_generation_prompt=False)


def _decoded(ids: list[int], tokenizer: Tokenizer | None) -> str:
    if ids and tokenizer:
        return tokenizer.decode([ids])[0]
    return ""


def rendered_row(chat: Chat, renderer: Renderer) -> str:
    if not renderer.templates:
        raise RowError("the row is a chat, and the model has no chat template")
    [rendering] = renderer.render([chat])
    if isinstance(rendering, Rejection):
        raise RowError(f"the template rejects the chat: {rendering.reason}")
    return _without_half_pairs(rendering)


def _as_paragraphs(chat: Chat) -> str:
    return "".join(f"{_words_of(message)}\n\n" for message in chat.messages)


def _words_of(message: Message) -> str:
    content = message.get("content")
    if isinstance(content, list):
        content = "\n".join(part["text"] for part in content)
    return "\n".join(text for text in (reasoning_of(message), content) if isinstance(text, str))


def _without_half_pairs(text: str) -> str:
    """A text that was cut to a length in UTF-16 may end in half an emoji, which no tokenizer takes."""
    return text.encode(errors="ignore").decode()

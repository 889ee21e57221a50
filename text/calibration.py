"""A user's calibration file as one text."""

import re
from dataclasses import replace
from pathlib import Path

from ..core.documents import read_user_text
from ..core.errors import UsageError
from ..core.tokenizer import Tokenizer
from .chat.render import Chat, Rejection, Renderer
from .count.lines import Line, RowError, split_rows
from .count.request import read_request

ROW_SUFFIXES = (".jsonl", ".ndjson", ".json")
FIRST_ROW_OF_CHATS = re.compile(r'[\s\[]*\{\s*"messages"\s*:\s*\[')


def calibration_text(path: Path, tokenizer: Tokenizer) -> str:
    """Rows of JSON have `messages`, which go through the template, or a `text`. Other files are text."""
    text = read_user_text(path)
    if path.suffix.lower() not in ROW_SUFFIXES:
        if FIRST_ROW_OF_CHATS.match(text):
            raise UsageError(
                f"{path.name} holds chats in JSON, and its name says that it is plain text.",
                "Rename it so that it ends with .jsonl, and the chats will go through the model's template.",
            )
        return text
    with Renderer(tokenizer.templates, tokenizer.special_tokens) as renderer:
        return "".join(_row_text(line, path, tokenizer, renderer) for line in split_rows(text, path.name))


def _row_text(line: Line, path: Path, tokenizer: Tokenizer, renderer: Renderer) -> str:
    try:
        row = line.value()
        if isinstance(row, dict) and isinstance(row.get("text"), str):
            return f"{row['text']}\n\n"
        if not isinstance(row, dict) or "messages" not in row:
            raise RowError("the row has neither messages nor a text")
        request = read_request(row, len(tokenizer.definition.tokens))
        chat = request.prompt
        if not isinstance(chat, Chat) or not tokenizer.templates:
            raise RowError("the row is a chat, and the model has no chat template")
        answer = [request.completion] if isinstance(request.completion, dict) else []
        whole = replace(chat, messages=[*chat.messages, *answer], add_generation_prompt=False)
        [rendered] = renderer.render([whole])
        if isinstance(rendered, Rejection):
            raise RowError(f"the template rejects the chat: {rendered.reason}")
    except RowError as error:
        raise UsageError(f"{path.name}, line {line.number}: {error}.", "Fix or remove that line.") from None
    return rendered

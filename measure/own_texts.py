"""A user's prose or chats as inputs. Of a chat, only what the assistant wrote is scored."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ..core.errors import UsageError
from ..core.tokenizer import Tokenizer
from ..formats.header import Header
from ..formats.mapped import ModelKind
from ..text.chat.markup import shared_length
from ..text.chat.render import Chat, Renderer
from ..text.rows.texts import blaming_line, rendered_row, user_rows, user_text, whole_chat
from .evaluation import OWN_TEXT, Evaluation, Window, make_evaluation
from .tool_calls import MOST_CALLS, CallPrompt

LONGEST_CHAT = 4096
# No answer begins so, and the template's text around it shows where one does.
MARKER = {"role": "assistant", "content": "¤"}


@dataclass(frozen=True)
class OwnTexts:
    evaluation: Evaluation
    calls: tuple[CallPrompt, ...]


def read_own_texts(
    paths: Sequence[Path],
    kind: ModelKind,
    header: Header,
    tokenizer: Tokenizer,
    stops: Collection[int],
    tokens: int,
) -> OwnTexts:
    """Each file gets its share of the `tokens`. Prose is scored as llama-perplexity scores it."""
    share = tokens // len(paths)
    longest = min(
        LONGEST_CHAT, header.get(f"{header.get('general.architecture')}.context_length", LONGEST_CHAT)
    )
    windows: list[Window] = []
    calls: list[CallPrompt] = []
    for path in paths:
        name = path.name if [each.name for each in paths].count(path.name) == 1 else str(path)
        first = next(user_rows(path, tokenizer), None)
        if kind == "causal" and first and isinstance(first[1].prompt, Chat):
            own, prompts = _of_chats(path, tokenizer, stops, share, longest)
            calls += prompts
        else:
            text = {OWN_TEXT: user_text(path, tokenizer, share)}
            encode = lambda text: tokenizer.encode([text], add_special=True)[0]  # noqa: E731
            own = list(make_evaluation(kind, header, text, encode, share).windows)
        windows += [replace(window, text=name) for window in own]
    return OwnTexts(Evaluation(kind, tuple(windows)), tuple(calls[:MOST_CALLS]))


def _of_chats(
    path: Path, tokenizer: Tokenizer, stops: Collection[int], tokens: int, longest: int
) -> tuple[list[Window], list[CallPrompt]]:
    """Each answer is an input of its own, since templates write earlier answers otherwise than the last."""
    windows: list[Window] = []
    calls: list[CallPrompt] = []
    with Renderer(tokenizer.templates, tokenizer.special_tokens) as renderer:
        for number, chat in _up_to_each_answer(path, tokenizer):
            *earlier, answer = chat.messages
            # A call that follows long reasoning would not be reached.
            variables = {"enable_thinking": False, **chat.variables}
            forms = (
                chat,
                replace(chat, messages=[*earlier, MARKER]),
                replace(chat, messages=earlier, add_generation_prompt=True, variables=variables),
            )
            with blaming_line(path, number):
                ids, marked, prompt = tokenizer.encode([rendered_row(form, renderer) for form in forms])
            start = shared_length(ids, marked)
            end = next((place + 1 for place in range(start, len(ids)) if ids[place] in stops), len(ids))
            if 0 < start < min(end, longest):
                windows.append(
                    Window(path.name, tuple(ids[:end][:longest]), range(start - 1, min(end, longest) - 1))
                )
            if answer.get("tool_calls") and len(prompt) < longest:
                names = tuple(str(call.get("function", call).get("name")) for call in answer["tool_calls"])
                offered = tuple(str(tool.get("function", tool).get("name")) for tool in chat.tools or ())
                calls.append(CallPrompt(tuple(prompt), offered or names, end - start))
            if sum(len(window.ids) for window in windows) >= tokens:
                break
    if not windows:
        raise UsageError(
            f"{path.name} has no answer of the assistant within the first {longest:,} tokens of a chat.",
            "Name chats that hold their answers.",
        )
    return windows, calls


def _up_to_each_answer(path: Path, tokenizer: Tokenizer) -> Iterator[tuple[int, Chat]]:
    for number, request in user_rows(path, tokenizer):
        if not isinstance(request.prompt, Chat):
            raise UsageError(
                f"{path.name}, line {number}: the row is no chat, and the first one is.", "Split the file."
            )
        chat = whole_chat(request.prompt, request, tokenizer)
        for place, message in enumerate(chat.messages):
            if place and message.get("role") == "assistant":
                yield number, replace(chat, messages=chat.messages[: place + 1])

"""Texts written for calibrating: prose, code, other languages, and chats with tools and reasoning."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ..core.tokenizer import Tokenizer
from ..text.chat.conversations import THINKING_ON
from ..text.chat.render import Chat, Renderer, reasoning_of

FOLDER = Path(__file__).with_name("texts")
SEPARATOR = "\n=====\n"
# Of a long default system prompt only the end is kept, or it would be much of the calibration.
MOST_PROMPT_CHARACTERS = 240


def plain_passages() -> list[list[str]]:
    """By kind."""
    texts = [(FOLDER / f"{kind}.txt").read_text("utf-8") for kind in ("prose", "code", "languages")]
    return [[passage.strip() + "\n\n" for passage in text.split(SEPARATOR)] for text in texts]


def written_passages(tokenizer: Tokenizer) -> list[str]:
    return interleaved([*plain_passages(), _chat_passages(tokenizer)])


def interleaved(kinds: Sequence[Sequence[str]]) -> list[str]:
    """Any run of the result has each kind in its share."""
    placed = [(number / len(kind), passage) for kind in kinds for number, passage in enumerate(kind)]
    return [passage for _, passage in sorted(placed, key=lambda pair: pair[0])]


def _chat_passages(tokenizer: Tokenizer) -> list[str]:
    """In the model's own template. What that cannot write is left out. Without one they are plain text."""
    chats = _chats()
    if not tokenizer.templates:
        return [_as_plain_text(chat) for chat in chats if not chat.tools]
    with Renderer(tokenizer.templates, tokenizer.special_tokens) as renderer:
        renderings = renderer.render(chats, strict=False)
    passages = []
    for chat, text in zip(chats, renderings, strict=True):
        tool_names = [tool["function"]["name"] for tool in chat.tools or ()]
        if not isinstance(text, str) or any(name not in text for name in tool_names):
            continue
        first_words = 0 if chat.tools else text.find(chat.messages[0]["content"])
        passages.append(text[max(0, first_words - MOST_PROMPT_CHARACTERS) :])
    return passages


def opened_answers(tokenizer: Tokenizer) -> list[str]:
    """Questions that call for reasoning, up to where the model begins. Many templates cannot write that."""
    if not tokenizer.templates:
        return []
    questions = [Chat(chat.messages[:1], variables=chat.variables) for chat in _chats() if chat.variables]
    with Renderer(tokenizer.templates, tokenizer.special_tokens) as renderer:
        return [text for text in renderer.render(questions, strict=False) if isinstance(text, str) and text]


def _chats() -> list[Chat]:
    chats = []
    for line in (FOLDER / "chats.jsonl").read_text("utf-8").splitlines():
        chat = Chat(**json.loads(line), add_generation_prompt=False)
        chats.append(replace(chat, variables=THINKING_ON) if reasoning_of(chat.messages[-1]) else chat)
    return chats


def _as_plain_text(chat: Chat) -> str:
    return "".join(f"{message['role'].title()}: {message['content']}\n\n" for message in chat.messages)

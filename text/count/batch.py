"""Counting a batch of rows, with one call to the template and one to the tokenizer for each kind of text."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, cast

from ...core.errors import GgufpressError
from ...core.tokenizer import Ids, Tokenizer
from ...formats.usage import CompletionDetails, Row
from ..chat.render import Chat, Rejection, Renderer, Rendering, reasoning_of
from ..chat.roles import Roles
from ..chat.server_tools import with_server_tools
from ..infill import infill_prompts
from ..rows.lines import Line, RowError
from ..rows.request import Gap, Request, read_request
from .reasoning import reasoning_tokens
from .replies import Replies

MAX_TEXT_CHARACTERS = 8 << 20

Encode = Callable[[Sequence[str]], list[Ids]]


@dataclass(slots=True)
class _Work:
    """A row on its way. `prompt_text` and `completion_texts` wait to be encoded."""

    line: int
    request: Request = field(init=False)
    error: str | None = None
    prompt_text: str = ""
    prompt_ids: Ids = field(default_factory=list)
    completion_texts: Sequence[str] = ()
    completion_ids: Ids = field(default_factory=list)


class Counter:
    """Threads may share a counter, each with a renderer of its own."""

    def __init__(self, tokenizer: Tokenizer, roles: Roles, encode_chats: Encode, with_ids: bool) -> None:
        self._tokenizer, self._roles, self._with_ids = tokenizer, roles, with_ids
        self._encode_chats = encode_chats
        self._replies = Replies(tokenizer, roles)
        self._piece = cache(tokenizer.token_bytes)
        # The tokenizer uses all cores by itself, and may live in a child that takes one call at a time.
        self._lock = threading.Lock()

    def count(self, lines: Sequence[Line], renderer: Renderer) -> list[Row]:
        rows = [_Work(line.number) for line in lines]
        _each(rows, self._read, lines)
        chats = _having(rows, "prompt", Chat)
        _each(chats, self._take_chat, self._render([row.request.prompt for row in chats], renderer))
        self._encode_prompts(rows)
        self._count_as_server(_having(rows, "prompt", Chat), renderer)
        self._write_replies(_having(rows, "completion", dict), renderer)
        self._encode_completions(rows)
        return [self._result(row) for row in rows]

    def _read(self, row: _Work, line: Line) -> None:
        request = row.request = read_request(line.value(), len(self._tokenizer.definition.tokens))
        if isinstance(request.completion, list):
            row.completion_ids = request.completion
        elif isinstance(request.completion, str):
            row.completion_texts = [_checked(request.completion)]
        match request.prompt:
            case Chat() as chat:
                self._admit(chat, request.warnings)
            case str() as text:
                row.prompt_text = _checked(text)
            case Gap() as gap:
                if self._roles.infill is None:
                    raise RowError("the model has no infill tokens; a recipe can name them under [infill]")
                _checked(gap.prefix + gap.suffix)
            case ids:
                row.prompt_ids = ids

    def _admit(self, chat: Chat, warnings: list[str]) -> None:
        if self._tokenizer.overrides_chat:
            return
        if not self._tokenizer.templates:
            raise RowError("the model has no chat template, so messages cannot be counted")
        for omitted in self._roles.behaviour.dialect.omissions(chat):
            warnings.append(f"the template leaves {omitted} out of the prompt")

    def _render(self, chats: Sequence[Any], renderer: Renderer) -> Sequence[Rendering]:
        chats = [self._roles.behaviour.dialect.adapt(chat) for chat in chats]
        if not self._tokenizer.overrides_chat:
            return renderer.render(chats, strict=False)
        with self._lock:
            texts = self._tokenizer.render_override([chat.arguments() for chat in chats])
        return [Rejection("the class's apply_chat_template raised") if t is None else t for t in texts]

    def _take_chat(self, row: _Work, rendering: Rendering) -> None:
        if isinstance(rendering, Rejection):
            what = "was stopped" if rendering.exceeded_limit else "rejects the chat"
            raise RowError(f"the template {what}: {rendering.reason}")
        row.prompt_text = _checked(rendering)

    def _encode_prompts(self, rows: Sequence[_Work]) -> None:
        encode_texts = partial(self._tokenizer.encode, add_special=True)
        for kind, encode in ((Chat, self._encode_chats), (str, encode_texts)):
            chosen = _having(rows, "prompt", kind)
            for row, ids in self._encode(encode, [(row, row.prompt_text) for row in chosen]):
                row.prompt_ids = ids
        infill = self._roles.infill
        if infill:
            gaps = [(row, row.request.prompt) for row in _having(rows, "prompt", Gap)]
            for row, ids in self._encode(partial(infill_prompts, self._tokenizer, infill), gaps):
                row.prompt_ids = ids

    def _count_as_server(self, rows: Sequence[_Work], renderer: Renderer) -> None:
        chats = [(row, chat) for row in rows if (chat := with_server_tools(cast(Chat, row.request.prompt)))]
        texts = zip(chats, self._render([chat for _, chat in chats], renderer) if chats else (), strict=True)
        for row, ids in self._encode(
            self._encode_chats, [(row, t) for (row, _), t in texts if isinstance(t, str)]
        ):
            if len(ids) != len(row.prompt_ids):
                row.request.warnings.append(
                    f"llama-server rewrites the tools, which gives {len(ids)} prompt tokens"
                )

    def _write_replies(self, rows: Sequence[_Work], renderer: Renderer) -> None:
        chats: dict[int, Chat] = {}

        def plan(row: _Work, message: Any) -> None:
            chat = self._replies.chat(message)
            if chat:
                chats[id(row)] = chat

        def write(row: _Work, message: Any) -> None:
            texts = self._replies.texts(message, renderings.get(id(row)), self._opens_block(row))
            row.completion_texts = [_checked(text) for text in texts]
            if reasoning_of(message) and self._roles.behaviour.reasoning is None:
                row.request.warnings.append("the reasoning was counted without tags, as none are known")

        messages = [row.request.completion for row in rows]
        _each(rows, plan, messages)
        renderings = dict(zip(chats, renderer.render(list(chats.values()), strict=False), strict=True))
        _each(rows, write, messages)

    def _encode_completions(self, rows: Sequence[_Work]) -> None:
        texts = [(row, text) for row in rows if row.error is None for text in row.completion_texts]
        for row, ids in self._encode(self._tokenizer.encode_continuation, texts):
            row.completion_ids += ids

    def _encode(
        self, encode: Callable[[Any], list[Ids]], jobs: Sequence[tuple[_Work, Any]]
    ) -> list[tuple[_Work, Ids]]:
        """Halves a batch on which the tokenizer fails, until the row at fault stands alone."""
        if not jobs:
            return []
        try:
            with self._lock:
                return list(zip((row for row, _ in jobs), encode([text for _, text in jobs]), strict=True))
        except GgufpressError as error:
            half = len(jobs) // 2
            if half:
                return self._encode(encode, jobs[:half]) + self._encode(encode, jobs[half:])
            jobs[0][0].error = error.cause
            return []

    def _opens_block(self, row: _Work) -> bool:
        """Only the assistant's turn can open a block. A tag in a user's message or in code does not."""
        tags, header = self._roles.behaviour.reasoning, self._roles.behaviour.turn.header
        if tags is None or isinstance(row.request.prompt, Gap):
            return False
        text = row.prompt_text or b"".join(self._pieces(row.prompt_ids)).decode(errors="replace")
        return tags.is_open(text.rpartition(header.strip())[2] if header.strip() else text)

    def _pieces(self, ids: Ids) -> list[bytes]:
        return list(map(self._piece, ids))

    def _details(self, row: _Work, ids: Ids) -> CompletionDetails | None:
        tags = self._roles.behaviour.reasoning
        if tags is None:
            return None
        tool_tags = [tag for tag in self._roles.tags if tag not in (tags.opening, tags.closing)]
        opened = bool(ids) and self._opens_block(row)
        count = reasoning_tokens(self._pieces(ids), tags, tool_tags, opened=opened)
        return CompletionDetails(reasoning_tokens=count)

    def _result(self, row: _Work) -> Row:
        if row.error is not None:
            return Row(line=row.line, error=f"line {row.line}: {row.error}")
        ids = row.completion_ids
        if ids and ids[-1] in self._roles.stops.reasons:
            ids = ids[:-1]
        return Row(
            line=row.line,
            prompt_tokens=len(row.prompt_ids),
            completion_tokens=len(ids),
            total_tokens=len(row.prompt_ids) + len(ids),
            completion_tokens_details=self._details(row, ids),
            prompt_ids=tuple(row.prompt_ids) if self._with_ids else None,
            warnings=tuple(row.request.warnings),
        )


def _each(rows: Sequence[_Work], step: Callable[[_Work, Any], None], inputs: Sequence[Any]) -> None:
    for row, value in zip(rows, inputs, strict=True):
        try:
            if row.error is None:
                step(row, value)
        except RowError as error:
            # The message may quote half a surrogate pair, which cannot be printed.
            row.error = str(error).encode(errors="backslashreplace").decode()


def _having(rows: Sequence[_Work], part: str, kind: type) -> list[_Work]:
    return [row for row in rows if row.error is None and isinstance(getattr(row.request, part), kind)]


def _checked(text: str) -> str:
    if len(text) > MAX_TEXT_CHARACTERS:
        raise RowError(f"a text has {len(text):,} characters, and the limit is {MAX_TEXT_CHARACTERS:,}")
    try:
        text.encode()
    except UnicodeEncodeError as fault:
        raise RowError(f"a text holds half a surrogate pair, {text[fault.start]}") from None
    return text

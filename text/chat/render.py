"""Rendering chats as transformers' `apply_chat_template` does, with the template in a sandbox."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from ...core.child import Child, ChildFailed
from ...core.errors import SourceError
from . import sandbox

Message = Mapping[str, Any]

DEFAULT, TOOL_USE = "default", "tool_use"
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
# For a whole batch. The sandbox's own limit on each chat comes first, unless it is stuck in C.
MAX_BATCH_SECONDS = 60
ADVICE = "Fix the template, or restore it from its origin."


@dataclass(frozen=True)
class Chat:
    """The arguments of `apply_chat_template`.

    transformers 5 takes nulls out of messages, and copies their reasoning to each name that templates read.
    `verbatim` messages are spared that. An `add_generation_prompt` of None is not passed on.
    """

    messages: Sequence[Message]
    tools: Sequence[Mapping[str, Any]] | None = None
    add_generation_prompt: bool | None = True
    variables: Mapping[str, Any] = field(default_factory=dict)
    verbatim: bool = False

    def arguments(self) -> dict[str, Any]:
        fixed = {"tools": self.tools, "add_generation_prompt": self.add_generation_prompt}
        return {**self.variables, "conversation": list(self.messages), **fixed}


@dataclass(frozen=True)
class Rejection:
    """Why a template gave no text. With `exceeded_limit`, it passed a limit of the sandbox."""

    reason: str
    exceeded_limit: bool = False


Rendering = str | Rejection


class Renderer:
    """A set of templates by name, and the special tokens that they see."""

    def __init__(self, templates: Mapping[str, str], special_tokens: Mapping[str, str]) -> None:
        self.templates = dict(templates)
        self.special_tokens = dict(special_tokens)
        self._child = Child("The chat template", untrusted=True, memory=sandbox.MAX_MEMORY_BYTES)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._child.close()

    def inputs(self, name: str) -> frozenset[str]:
        """The variables that a template reads. One that does not parse is refused."""
        result = self._call(sandbox.parse, self.templates[name])
        if isinstance(result, dict):
            which = "chat template" if name == DEFAULT else f"chat template {name!r}"
            what = "was stopped" if result.get("exceeded_limit") else "does not parse"
            raise SourceError(f"The {which} {what}: {result['reason'].rstrip('.')}.", ADVICE)
        return frozenset(result)

    def render(
        self, chats: Sequence[Chat], name: str | None = None, *, strict: bool = True
    ) -> list[Rendering]:
        """By default with the template that transformers would pick. If `strict`, a passed limit raises."""
        names = [name or self._pick(chat) for chat in chats]
        jobs = [
            (self.templates[name], {**self.special_tokens, **chat_variables(chat)})
            for name, chat in zip(names, chats, strict=True)
            if name in self.templates
        ]
        replies = self._call(sandbox.render, jobs, strict) if jobs else []
        results = [reply if isinstance(reply, str) else Rejection(**reply) for reply in replies]
        if strict and results and isinstance(last := results[-1], Rejection) and last.exceeded_limit:
            raise SourceError(f"The chat template was stopped: {last.reason}.", ADVICE)
        rest = iter(results)
        return [next(rest) if n in self.templates else Rejection(f"no template is named {n}") for n in names]

    def text(self, chat: Chat) -> str:
        """One rendering, which is empty if the template rejects the chat."""
        [result] = self.render([chat])
        return result if isinstance(result, str) else ""

    def _pick(self, chat: Chat) -> str:
        if chat.tools is not None and TOOL_USE in self.templates:
            return TOOL_USE
        return DEFAULT

    def _call(self, function: Callable[..., Any], *args: Any) -> Any:
        try:
            return self._child.call_within(MAX_BATCH_SECONDS, function, *args)
        except ChildFailed as failure:
            raise SourceError(failure.cause, ADVICE) from None


def chat_variables(chat: Chat) -> dict[str, Any]:
    """What a template sees, apart from the special tokens."""
    return {
        "documents": None,
        **chat.variables,
        "messages": chat.messages if chat.verbatim else [*map(_normalized, chat.messages)],
        "tools": chat.tools,
        **({} if (add := chat.add_generation_prompt) is None else {"add_generation_prompt": add}),
    }


def reasoning_of(message: Message) -> Any:
    return next((message[key] for key in REASONING_KEYS if message.get(key) is not None), None)


def _normalized(message: Message) -> Message:
    if len(message) == 2 and "role" in message and message.get("content") is not None:
        return message
    seen = {key: value for key, value in message.items() if value is not None}
    reasoning = reasoning_of(seen)
    if reasoning is None:
        return seen
    return {"thinking": reasoning, **seen, "reasoning_content": reasoning}

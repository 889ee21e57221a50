"""The form in which a template wants messages, found by trying each form that clients send."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, Literal

from .conversations import TIDES, assistant, call, parts, result, system, user
from .render import Chat, Message, Renderer

# Words that no template holds, to be found again in its output.
QUESTION, THOUGHT, ANSWER, ARGUMENT = "Qzquestion", "Qzthought", "Qzanswer", "Qzargument"

ROLES, OTHER_ROLE = ("system", "developer", "user", "assistant", "tool"), "other"

NoContent = Literal["absent", "null", "empty"]
NO_CONTENT: tuple[NoContent, ...] = ("absent", "empty", "null")


@dataclass(frozen=True)
class Dialect:
    """`part_roles` may have a list of parts as content. `no_content` is the content beside a tool call."""

    part_roles: frozenset[str] = frozenset()
    no_content: NoContent = "empty"
    arguments_as_text: bool = False
    shows_calls: bool = False
    shows_tools: bool = False
    skipped_roles: frozenset[str] = frozenset()

    def omissions(self, chat: Chat) -> list[str]:
        """What the chat holds and the template will leave out."""
        roles = dict.fromkeys(message["role"] for message in chat.messages) if self.skipped_roles else {}
        skipped = [role for role in roles if (role if role in ROLES else OTHER_ROLE) in self.skipped_roles]
        calls = not self.shows_calls and any(message.get("tool_calls") for message in chat.messages)
        return [
            *["tools"] * bool(chat.tools and not self.shows_tools),
            *["tool_calls"] * calls,
            *(f"the role {role[:40]!r}" for role in skipped),
        ]

    def adapt(self, chat: Chat) -> Chat:
        """The same chat in this dialect. Parts must be text, and arguments must be parsed."""
        if all(type(m.get("content")) is str and "tool_calls" not in m for m in chat.messages):
            return chat
        messages = [self._adapt(message) for message in chat.messages]
        return replace(chat, messages=messages, verbatim=self.no_content == "null")

    def _adapt(self, message: Message) -> Message:
        adapted = {key: value for key, value in message.items() if value is not None}
        content = message.get("content")
        calls = message.get("tool_calls")
        if isinstance(content, list) and message["role"] not in self.part_roles:
            adapted["content"] = joined(content)
        if calls and not content and self.no_content == "null":
            adapted["content"] = None
        elif content is None and (self.no_content == "empty" or not calls):
            adapted["content"] = ""
        if not calls:
            adapted.pop("tool_calls", None)
        elif self.arguments_as_text:
            adapted["tool_calls"] = [with_text_arguments(each) for each in calls]
        return adapted


def joined(content: Sequence[Mapping[str, Any]]) -> str:
    """Text parts as llama-server joins them for a template that reads only strings."""
    return "\n".join(part["text"] for part in content)


def with_text_arguments(tool_call: Mapping[str, Any], **layout: Any) -> dict[str, Any]:
    function = tool_call["function"]
    arguments = json.dumps(function["arguments"], ensure_ascii=False, **layout)
    return {**tool_call, "function": {**function, "arguments": arguments}}


def calling(count: int = 1, **more: Any) -> Chat:
    """A finished turn that calls tools."""
    calls = [call(number, {"port": ARGUMENT}) for number in range(1, count + 1)]
    return Chat([user(QUESTION), assistant(None, tool_calls=calls, **more)], [TIDES], False)


def find_dialect(renderer: Renderer) -> Dialect:
    forms = (Dialect(no_content=n, arguments_as_text=a) for a, n in product((False, True), NO_CONTENT))
    working = (form for form in forms if _writes_call(renderer.text(form.adapt(calling()))))
    form = next(working, None)
    return replace(
        form or Dialect(),
        part_roles=_part_roles(renderer),
        shows_calls=form is not None,
        shows_tools=TIDES["function"]["name"] in renderer.text(Chat([user(QUESTION)], [TIDES])),
        skipped_roles=_skipped_roles(renderer, form or Dialect()),
    )


def _writes_call(text: str) -> bool:
    return ARGUMENT in text and "None" not in text.partition(QUESTION)[2]


def _skipped_roles(renderer: Renderer, form: Dialect) -> frozenset[str]:
    """The roles that the template accepts and leaves out. `OTHER_ROLE` stands for any unknown one."""
    question = user(QUESTION)
    chats = {
        role: Chat([{"role": role, "content": ANSWER}, question])
        for role in ("system", "developer", OTHER_ROLE)
    }
    chats["tool"] = form.adapt(Chat([*calling().messages, result(1, ANSWER)], [TIDES]))
    return frozenset(
        role for role, chat in chats.items() if (text := renderer.text(chat)) and ANSWER not in text
    )


def _part_roles(renderer: Renderer) -> frozenset[str]:
    both = parts(THOUGHT, ANSWER)
    chats = {
        "system": Chat([system(both), user(QUESTION)]),
        "user": Chat([user(both)]),
        "assistant": Chat([user(QUESTION), assistant(both), user(QUESTION)]),
    }
    texts = {role: renderer.text(chat) for role, chat in chats.items()}
    # A template that expects a string may print the list as Python or JSON spells it.
    return frozenset(
        role
        for role, text in texts.items()
        if THOUGHT in text and ANSWER in text and f"'{ANSWER}'" not in text and f'"{ANSWER}"' not in text
    )

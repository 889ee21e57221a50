"""A chat as a row of slots, and the fixed texts that a template writes between them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from typing import Any, Literal, NamedTuple

from ...text.chat.render import Chat, Message, reasoning_of
from .spellings import SYSTEM, TOOLS, Spelling, Stripped, ToolList, filled

# A `preface` is the text of a message that also calls tools.
Slot = Literal["start", "question", "thought", "answer", "preface", "name", "arguments", "result", "end"]
# A template may leave these out.
OPTIONAL: tuple[Slot, ...] = ("thought", "preface")


class Case(NamedTuple):
    """All that a fixed text may depend on. A `current` slot is in the last question, or after it."""

    system: bool
    tools: bool
    thinks: bool
    current: bool


Transitions = dict[tuple[Slot, Slot], dict[Case, str]]


@dataclass(frozen=True)
class Layout:
    """`between` has the texts from one slot to the next, with marks for the system prompt, tools and dates.

    `spellings` are by slot, and `SYSTEM`. A layout without `tools` takes none. Unless it `shows_calls`, a
    message with calls is an answer.
    """

    between: Transitions
    spellings: Mapping[str, Spelling]
    tools: ToolList | None = None
    shows_calls: bool = False

    def spelling(self, slot: str) -> Spelling:
        return self.spellings.get(slot, Stripped())

    def render(self, chat: Chat, thinks: bool, day: date) -> str:
        """What the Go template of this layout writes."""
        rules = [message["content"] for message in chat.messages if message["role"] == "system"]
        values = {
            SYSTEM: self.spelling(SYSTEM).spell("\n\n".join(rules)),
            TOOLS: self.tools.spell(chat.tools) if self.tools and chat.tools else "",
        }
        text = ""
        previous: Slot = "start"
        for slot, value, current in slots_of(chat.messages, self.shows_calls):
            case = Case(bool(rules), bool(chat.tools), thinks, current)
            lead = self.between.get((previous, slot), {}).get(case)
            if lead is not None:
                text += filled(lead, day, **values) + (
                    "" if slot == "end" else self.spelling(slot).spell(value)
                )
                previous = slot
        return text


def slots_of(messages: Sequence[Message], shows_calls: bool) -> Iterator[tuple[Slot, Any, bool]]:
    """Each with its value, and whether it is current."""
    last_question = max((place for place, each in enumerate(messages) if each["role"] == "user"), default=0)
    for place, message in enumerate(messages):
        role = message["role"]
        content = message.get("content") or ""
        current = place >= last_question
        if role in ("user", "tool"):
            yield "question" if role == "user" else "result", content, current
        if role != "assistant":
            continue
        thought = reasoning_of(message)
        if thought:
            yield "thought", thought, current
        if not shows_calls or not message.get("tool_calls"):
            yield "answer", content, current
            continue
        if content:
            yield "preface", content, current
        for each in message["tool_calls"]:
            yield "name", each["function"]["name"], current
            yield "arguments", each["function"]["arguments"], current
    yield "end", "", True

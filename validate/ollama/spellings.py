"""The ways in which templates write a message's text or a tool's JSON, and the marks for what varies."""

import json
import re
from dataclasses import dataclass
from datetime import date
from itertools import product
from typing import Any

WHITE_SPACE = " \t\r\n"
# Private characters enclose the name of what is to stand there, or the layout of a date.
MARK = re.compile("\ue000([^\ue001]*)\ue001")
SYSTEM, TOOLS = "system", "tools"
MARKED_CLOCK = "{% macro strftime_now(layout) %}\ue000{{ layout }}\ue001{% endmacro %}\n"


@dataclass(frozen=True)
class Stripped:
    """A text, without these characters on each side."""

    left: str = ""
    right: str = ""

    def spell(self, value: Any) -> str:
        return str(value).lstrip(self.left).rstrip(self.right)


@dataclass(frozen=True)
class Serialized:
    """A value in JSON or, `as_python`, as `str` gives it."""

    spaced: bool = True
    indent: int | None = None
    as_python: bool = False

    def spell(self, value: Any) -> str:
        if self.as_python:
            return repr(value)
        separators = None if self.spaced else (",", ":")
        return json.dumps(value, ensure_ascii=False, indent=self.indent, separators=separators)


Spelling = Stripped | Serialized
# Those that strip less come first.
OF_TEXTS: tuple[Spelling, ...] = (
    *(Stripped(*sides) for sides in product(("", "\n", WHITE_SPACE), repeat=2)),
    Serialized(),
)
OF_OBJECTS = (
    Serialized(),
    Serialized(spaced=False),
    Serialized(indent=2),
    Serialized(indent=4),
    Serialized(as_python=True),
)


@dataclass(frozen=True)
class ToolList:
    """Without a `separator`, the tools are one list. With `bare`, each is its `function` alone."""

    spelling: Serialized
    separator: str | None = None
    bare: bool = False

    def spell(self, tools: Any) -> str:
        if self.separator is None:
            return self.spelling.spell(list(tools))
        return self.separator.join(
            self.spelling.spell(tool["function"] if self.bare else tool) for tool in tools
        )


def mark(name: str) -> str:
    return f"\ue000{name}\ue001"


def with_marked_clock(templates: dict[str, str]) -> dict[str, str]:
    return {name: MARKED_CLOCK * ("strftime_now" in text) + text for name, text in templates.items()}


def filled(text: str, day: date, **values: str) -> str:
    """Each mark becomes its value, or else that day."""
    return MARK.sub(lambda found: values[found[1]] if found[1] in values else day.strftime(found[1]), text)

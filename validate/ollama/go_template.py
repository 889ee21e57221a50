"""A `Layout` in Go's template language, as Ollama runs it."""

import calendar
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from .go_spellings import definition, quoted
from .layout import Case, Layout, Slot
from .spellings import MARK, SYSTEM, TOOLS, Serialized, Spelling, Stripped

CONDITIONS = {"system": "$.System", "tools": "$.Tools", "thinks": "$.Think", "current": "$current"}
VALUES: dict[Slot, str] = {
    "thought": "$message.Thinking",
    "name": "$call.Function.Name",
    "arguments": "$call.Function.Arguments",
}
# Ollama's only clock is `currentDate`, which gives 2025-01-15.
DATE_PARTS = {"%Y": (0, 4), "%y": (2, 4), "%m": (5, 7), "%d": (8, 10)}
MONTHS = {"%B": calendar.month_name, "%b": calendar.month_abbr}


class NoGoEquivalent(Exception):
    """The template asks the clock for more than the day."""


def go_template(layout: Layout, call_tag: str | None, thought_tags: tuple[str, str] | None) -> str:
    writer = _Writer(layout)
    body = [
        '{{ $previous := "start" }}{{ $asked := 0 }}{{ $current := true }}',
        '{{ range $place, $message := .Messages }}{{ if eq $message.Role "user" }}'
        "{{ $asked = $place }}{{ end }}{{ end }}",
        "{{ range $place, $message := .Messages }}{{ $current = ge $place $asked }}",
        *_indented(writer.message()),
        "{{ end }}{{ $current = true }}",
        *writer.slot("end"),
    ]
    definitions = [line for spelling, name in writer.used.items() for line in definition(name, spelling)]
    lines = [*definitions, *_declarations(call_tag, thought_tags), *body]
    return "\n".join(line.replace("{{ ", "{{- ", 1) for line in lines)


def _declarations(call_tag: str | None, thought_tags: tuple[str, str] | None) -> Iterator[str]:
    """Never written. Ollama reads from the shape of a template which tags to look for in a reply."""
    calls = f"{{{{ if .ToolCalls }}}}{call_tag}{{{{ end }}}}" if call_tag else ""
    thoughts = (
        "{{ if .Thinking }}" + "{{ .Thinking }}".join(thought_tags) + "{{ end }}" if thought_tags else ""
    )
    if calls or thoughts:
        yield "{{ if false }}{{ range .Messages }}" + calls + thoughts + "{{ end }}{{ end }}"


@dataclass
class _Writer:
    """`used` has the name of each spelling that needs a definition."""

    layout: Layout
    used: dict[Spelling, str] = field(default_factory=dict)

    def message(self) -> list[str]:
        reply = self.slot("answer")
        if self.layout.shows_calls:
            call = [*self.slot("name"), *self.slot("arguments")]
            calls = [
                *_block("if $message.Content", self.slot("preface")),
                *_block("range $call := $message.ToolCalls", call),
            ]
            reply = _choice({"$message.ToolCalls": calls}, reply)
        by_role = {
            "user": self.slot("question"),
            "assistant": [*_block("if $message.Thinking", self.slot("thought")), *reply],
            "tool": self.slot("result"),
        }
        return _choice({f'eq $message.Role "{role}"': lines for role, lines in by_role.items()})

    def slot(self, slot: Slot) -> list[str]:
        """The text that leads to it from the previous one, then its value."""
        leads = {first: texts for (first, second), texts in self.layout.between.items() if second == slot}
        if not leads or slot == "end":
            value = ""
        else:
            value = self._spelled(self.layout.spelling(slot), VALUES.get(slot, "$message.Content"))
            value += f'{{{{ $previous = "{slot}" }}}}'
        cases = [case for texts in self.layout.between.values() for case in texts]
        return _choice({
            f'eq $previous "{first}"': self._by_case({case: texts.get(case) for case in cases}, value)
            for first, texts in leads.items()
        })  # fmt: skip

    def _by_case(self, texts: Mapping[Case, str | None], value: str) -> list[str]:
        """Asks only for the conditions that matter."""
        for name, condition in CONDITIONS.items():
            flipped = {case: case._replace(**{name: not getattr(case, name)}) for case in texts}
            if any(texts.get(other, texts[case]) != texts[case] for case, other in flipped.items()):
                yes, no = (
                    {c: text for c, text in texts.items() if getattr(c, name) is side}
                    for side in (True, False)
                )
                return _choice({condition: self._by_case(yes, value)}, self._by_case(no, value))
        text = next(iter(texts.values()))
        return [line] if text is not None and (line := self._fixed(text) + value) else []

    def _fixed(self, text: str) -> str:
        actions = ""
        for place, part in enumerate(MARK.split(text)):
            if place % 2 == 0:
                actions += _literal(part)
            elif part == SYSTEM:
                actions += self._spelled(self.layout.spelling(SYSTEM), "$.System")
            else:
                actions += self._tools() if part == TOOLS else _date(part)
        return actions

    def _tools(self) -> str:
        tools = self.layout.tools
        assert tools
        if tools.separator is None:
            return self._spelled(tools.spelling, "$.Tools")
        each = self._spelled(tools.spelling, "$tool.Function" if tools.bare else "$tool")
        separator = "{{ if $number }}" + _literal(tools.separator) + "{{ end }}"
        return "{{ range $number, $tool := $.Tools }}" + separator + each + "{{ end }}"

    def _spelled(self, spelling: Spelling, value: str) -> str:
        if spelling == Stripped():
            return f"{{{{ {value} }}}}"
        is_serialized = isinstance(spelling, Serialized)
        name = self.used.setdefault(
            spelling, f"{'serialize' if is_serialized else 'strip'}{len(self.used) + 1}"
        )
        return f'{{{{ template "{name}" {f"(json {value})" if is_serialized else value} }}}}'


def _literal(text: str) -> str:
    """As a string of Go's, so that whatever the source's template writes stays text."""
    return f"{{{{ {quoted(text)} }}}}" if text else ""


def _date(layout: str) -> str:
    actions = ""
    for part in re.split("(%.)", layout):
        if part in DATE_PARTS:
            actions += "{{{{ slice currentDate {} {} }}}}".format(*DATE_PARTS[part])
        elif part in MONTHS:
            for number in range(1, 13):
                condition = f'eq (slice currentDate 5 7) "{number:02}"'
                actions += f"{{{{ if {condition} }}}}{MONTHS[part][number]}{{{{ end }}}}"
        elif "%" in part:
            raise NoGoEquivalent(part)
        else:
            actions += _literal(part)
    return actions


def _choice(branches: Mapping[str, list[str]], otherwise: list[str] | None = None) -> list[str]:
    lines: list[str] = []
    for condition, body in branches.items():
        if body or otherwise:
            lines += [f"{{{{ {'else if' if lines else 'if'} {condition} }}}}", *_indented(body)]
    if otherwise:
        lines += ["{{ else }}", *_indented(otherwise)]
    return [*lines, "{{ end }}"] if lines else []


def _block(opening: str, body: list[str]) -> list[str]:
    return [f"{{{{ {opening} }}}}", *_indented(body), "{{ end }}"] if body else []


def _indented(lines: list[str]) -> list[str]:
    return [f"  {line}" for line in lines]

"""Cutting a file of JSON Lines, or a JSON array, into rows that know their line."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from ...core.errors import UsageError

MAX_ROWS = 1_000_000
MAX_ROW_CHARACTERS = 32 << 20
MAX_NESTING = 64

BLANK = re.compile(r"\s*")
# An array, or objects that are spread over lines as `jq` prints them.
ARRAY, SPREAD = re.compile(r"\s*\["), re.compile(r"\s*\{[ \t]*\n")


class RowError(Exception):
    """One row cannot be read, which says nothing of the others."""


@dataclass(frozen=True, slots=True)
class Line:
    """A row's JSON text and the line on which it starts."""

    number: int
    text: str

    def value(self) -> Any:
        if len(self.text) > MAX_ROW_CHARACTERS:
            raise RowError(f"the row has more than {MAX_ROW_CHARACTERS:,} characters")
        try:
            value = json.loads(self.text)
        except json.JSONDecodeError as fault:
            if "\n" not in self.text.strip():
                raise RowError(f"not valid JSON: {fault.msg}, at column {fault.colno}") from None
            where = f"on line {self.number + fault.lineno - 1}"
            raise RowError(f"not valid JSON: {fault.msg}, {where}; no row after it was read") from None
        except ValueError:
            raise RowError("a number in the row is too long") from None
        except RecursionError:
            raise RowError(f"the row is nested more than {MAX_NESTING} deep") from None
        if self.text.count("[") + self.text.count("{") > MAX_NESTING:
            refuse_nesting(value)
        return value


def refuse_nesting(value: Any) -> None:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        groups = [
            item.values() if isinstance(item, dict) else item
            for item in level
            if isinstance(item, dict | list)
        ]
        if not groups:
            return
        level = [item for group in groups for item in group]
    raise RowError(f"the row is nested more than {MAX_NESTING} deep")


def split_rows(text: str, name: str) -> list[Line]:
    # JSON has no raw CR inside a string, but it may have U+2028, at which `splitlines` would cut.
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    in_array = ARRAY.match(text) and not _is_first_of_lines(text)
    rows = _values(text, bool(in_array)) if in_array or SPREAD.match(text) else _lines(text)
    lines = list(islice(rows, MAX_ROWS + 1))
    if len(lines) > MAX_ROWS:
        raise UsageError(f"{name} has more than {MAX_ROWS:,} rows.", "Split the file.")
    if not lines:
        raise UsageError(
            f"{name} has no rows.", 'Put one JSON object on each line, such as {"prompt": "Hello"}.'
        )
    if in_array and _is_message(lines[0]):  # Then the array is one chat.
        return [Line(1, text)]
    return lines


def _is_message(line: Line) -> bool:
    try:
        return is_message(line.value())
    except RowError:
        return False


def is_message(value: Any) -> bool:
    """In OpenAI's form, or in ShareGPT's."""
    return isinstance(value, dict) and (
        value.keys() >= {"role", "content"} or value.keys() >= {"from", "value"}
    )


def _is_first_of_lines(text: str) -> bool:
    """An array that fills the first line and is followed by more is one bad row among JSON Lines."""
    first, _, rest = text.strip().partition("\n")
    return first.rstrip().endswith("]") and rest.lstrip().startswith(("{", "["))


def _lines(text: str) -> Iterator[Line]:
    number, counted = 1, 0
    for match in re.finditer("[^\n]+", text):
        number = number + text.count("\n", counted, match.start())
        counted = match.end()
        # Files that were joined with `cat` keep each one's byte order mark.
        line = match[0].removeprefix("\ufeff")
        if line.strip():
            yield Line(number, line)


def _values(text: str, in_array: bool) -> Iterator[Line]:
    """Where the JSON breaks, all that is left becomes one last row, which then gets the error."""
    decode = json.JSONDecoder().raw_decode
    position = _skip(text, text.index("[") + 1 if in_array else 0)
    number, counted = 1, 0
    while in_array or position < len(text):
        number = number + text.count("\n", counted, position)
        counted = position
        if in_array and text.startswith("]", position) and _skip(text, position + 1) == len(text):
            return
        try:
            end = decode(text, position)[1]
        except (ValueError, RecursionError):
            yield Line(number, text[position : position + MAX_ROW_CHARACTERS])
            return
        yield Line(number, text[position:end])
        position = _skip(text, end)
        if text.startswith(",", position):
            position = _skip(text, position + 1)


def _skip(text: str, position: int) -> int:
    match = BLANK.match(text, position)
    return match.end() if match else position

"""A recipe's `[chat]` and `[infill]` tables. Whatever they leave out is found from the source's behaviour."""

from typing import Annotated, Literal

from pydantic import StringConstraints

from .table import RecipePath, Table

Spelling = Annotated[str, StringConstraints(min_length=1)]


class ChatTable(Table):
    """`reasoning_tags` open and close a thinking block. `tool_tags` and `stop_tokens` add to those found."""

    template: RecipePath | None = None
    reasoning_tags: tuple[Spelling, Spelling] | None = None
    tool_tags: tuple[Spelling, ...] = ()
    stop_tokens: tuple[Spelling, ...] = ()
    not_stop_tokens: tuple[Spelling, ...] = ()


class InfillTable(Table):
    """Tokens are named by their text. `end` closes the infilled middle, so it stops generation."""

    prefix: Spelling | None = None
    suffix: Spelling | None = None
    middle: Spelling | None = None
    end: Spelling | None = None
    pad: Spelling | None = None
    repository: Spelling | None = None
    file_separator: Spelling | None = None
    order: Literal["prefix-first", "suffix-first"] | None = None

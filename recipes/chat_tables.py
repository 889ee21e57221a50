"""A recipe's `[chat]` and `[infill]` tables. Whatever they leave out is found from the source's behaviour."""

from typing import Annotated, Literal

from pydantic import StringConstraints

from .table import RecipePath, Table

Spelling = Annotated[str, StringConstraints(min_length=1)]


class ChatTable(Table):
    template: RecipePath | None = None
    """A Jinja template that replaces all of the source's."""
    reasoning_tags: tuple[Spelling, Spelling] | None = None
    """The tags that open and close a thinking block, in place of those that were found."""
    tool_tags: tuple[Spelling, ...] = ()
    """Further tokens that belong to tool calls, and so must be printed."""
    stop_tokens: tuple[Spelling, ...] = ()
    """Further tokens that stop generation."""
    not_stop_tokens: tuple[Spelling, ...] = ()
    """Tokens that must not stop generation, although the source lists them."""


class InfillTable(Table):
    """Tokens are named by their text."""

    prefix: Spelling | None = None
    """The token before the text that precedes the gap."""
    suffix: Spelling | None = None
    """The token before the text that follows the gap."""
    middle: Spelling | None = None
    """The token after which the model fills the gap."""
    end: Spelling | None = None
    """The token that ends the filled gap, and so stops generation. Without this key it is a known spelling,
    or else EOS."""
    pad: Spelling | None = None
    """The padding token for infill."""
    repository: Spelling | None = None
    """The token before a repository's name."""
    file_separator: Spelling | None = None
    """The token between two files."""
    order: Literal["prefix-first", "suffix-first"] | None = None
    """Which of the two texts comes first in the prompt. Without this key the prefix does."""

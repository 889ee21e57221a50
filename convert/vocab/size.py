"""How many tokens a file lists: llama.cpp needs exactly one for each row of the embedding."""

import re

from ...core.errors import SourceError, UsageError
from ...core.events import warn
from ...core.tokenizer import Tokenizer
from ...formats.vocab import TokenRoles
from ...recipes.tokenizer_table import TokenizerTable
from ...text.engines.engine import MAX_TOKENS
from ...text.naming import recipe_token

PLACEHOLDER = re.compile(
    r"[<\[].*(reserved|unused|placeholder|dummy|extra|special|pad)\D*\d+\W+", re.IGNORECASE
)
NAMES_SHOWN = 8
ROW_PADDING = 8


def tokens_in_use(tokenizer: Tokenizer, roles: TokenRoles) -> frozenset[int]:
    """Those that frame a text, have a role, or stand in a chat template."""
    templates = "\n".join(tokenizer.templates.values())
    spelled = (token.id for token in tokenizer.added_tokens if token.text in templates)
    ends = (tokenizer.special_ids[role] for role in ("bos", "eos") if role in tokenizer.special_ids)
    before, after = tokenizer.framing
    return frozenset((*before, *after, *ends, *roles.special_ids.values(), *roles.in_use, *spelled))


def undroppable(tokenizer: Tokenizer, table: TokenizerTable, roles: TokenRoles, size: int) -> list[int]:
    """The tokens from `size` on that are neither unused nor given up by the recipe."""
    tokens = tokenizer.definition.tokens
    in_use = tokens_in_use(tokenizer, roles)
    # Ordinary text never gives a special token, so one without a template or a role has no use.
    markup = {token.text for token in tokenizer.added_tokens if token.special}
    with_role = {tokens[token] for token in tokenizer.special_ids.values()}

    def spare(text: str) -> bool:
        unused = text not in with_role and (text in markup or PLACEHOLDER.fullmatch(text))
        return bool(not text or text in table.drop or unused)

    return [n for n in range(size, len(tokens)) if n in in_use or not spare(tokens[n])]


def lost_tokens(tokenizer: Tokenizer, rows: int) -> str:
    """A sentence, if the embedding has more rows than padding to a round number explains."""
    count = len(tokenizer.definition.tokens)
    if rows <= count or rows % ROW_PADDING == 0:
        return ""
    return (
        f"The embedding has {rows:,} rows for {count:,} tokens, so training probably added tokens that this "
        "tokenizer lacks. Use the tokenizer and the chat template that the model was trained with."
    )


def list_tokens(tokenizer: Tokenizer, ids: list[int]) -> str:
    shown = ", ".join(f"{tokenizer.definition.tokens[n]!r} ({n})" for n in ids[:NAMES_SHOWN])
    return shown + (f" and {len(ids) - NAMES_SHOWN:,} more" if len(ids) > NAMES_SHOWN else "")


def fit_size(
    tokenizer: Tokenizer, table: TokenizerTable, roles: TokenRoles, rows: int | None, vocab_only: bool
) -> tuple[int, tuple[str, ...]]:
    """The number of tokens to write, and what was padded or dropped for it."""
    count = len(tokenizer.definition.tokens)
    size = _wanted_size(tokenizer, table, rows)
    if size >= count:
        lost = lost_tokens(tokenizer, size)
        if lost:
            warn(lost)
        padding = (
            lost or f"The embedding has {size:,} rows for {count:,} tokens; the rest are listed as UNUSED."
        )
        return size, (padding,) * (size > count)
    needed = undroppable(tokenizer, table, roles, size)
    if not needed:
        dropped = list_tokens(tokenizer, list(range(size, count)))
        return size, (f"These tokens have no embedding row and no use, and were dropped: {dropped}.",)
    surplus = list_tokens(tokenizer, needed)
    cause = f"The tokenizer has {count:,} tokens, but the embedding has {size:,} rows: none for {surplus}."
    if vocab_only:
        warn(cause)
        return count, (cause,)
    if tokens_in_use(tokenizer, roles).intersection(needed):
        raise SourceError(cause, "A template or stop rule uses them, so resize the embedding and train them.")
    raise SourceError(cause, "Resize the embedding, or list them as drop in the recipe's [tokenizer] table.")


def _wanted_size(tokenizer: Tokenizer, table: TokenizerTable, rows: int | None) -> int:
    definition = tokenizer.definition
    dropped = {recipe_token(definition, text, "tokenizer.drop") for text in table.drop}
    if table.pad_to is not None and (
        table.pad_to != (rows or table.pad_to) or not 0 < table.pad_to <= MAX_TOKENS
    ):
        raise UsageError(
            f"tokenizer.pad_to is {table.pad_to:,}, which is not the embedding's rows.", "Remove it."
        )
    size = rows or table.pad_to or len(definition.tokens) - len(dropped)
    if size > MAX_TOKENS:
        raise SourceError(f"vocab_size is {size:,}; the limit is {MAX_TOKENS:,}.", "Check config.json.")
    kept = sorted(token for token in dropped if token < size)
    if kept:
        raise UsageError(
            f"tokenizer.drop names {list_tokens(tokenizer, kept)}, but only tokens after the embedding's "
            "last row can be dropped.",
            "Take them out of that list.",
        )
    return size

"""A recipe's `[tokenizer]` table. Whatever it leaves out is read from the source or found by trial."""

from typing import Literal

from .table import Table


class TokenizerTable(Table):
    """Tokens are named by their text.

    `reference`, `pattern`, the framing and the named tokens say what the reference is, so the gate follows
    them. The fields from `pre` on only set keys of the file, which must still agree with the reference.
    """

    reference: Literal["class", "tokenizer.json", "tokenizer.model", "tekken.json"] | None = None
    pattern: str | None = None
    add_bos: bool | None = None
    add_eos: bool | None = None
    add_sep: bool | None = None
    bos_token: str | None = None
    eos_token: str | None = None
    sep_token: str | None = None
    pad_token: str | None = None
    unk_token: str | None = None

    pre: str | None = None
    ignore_merges: bool | None = None
    add_space_prefix: bool | None = None
    lstrip: bool | None = None
    rstrip: bool | None = None
    lowercase: bool | None = None
    strip_accents: bool | None = None
    nfc: bool | None = None
    remove_extra_whitespaces: bool | None = None
    clean_spaces: bool | None = None
    token_types: dict[str, Literal["normal", "control", "user_defined", "unused"]] = {}
    visible: tuple[str, ...] = ()
    drop: tuple[str, ...] = ()
    pad_to: int | None = None

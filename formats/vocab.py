"""A vocabulary as GGUF holds it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from .header import Metadata


@dataclass(frozen=True)
class TokenRoles:
    """What chats, stopping and infill need of a vocabulary.

    `special_ids` is keyed by the middle of `tokenizer.ggml.*_token_id`: `eos`, `eot`, `eom`, `fim_pre` and
    so on. `visible` tokens are printed even if the source calls them special. `in_use` tokens are never
    dropped. `metadata` is written as it is.
    """

    special_ids: Mapping[str, int] = field(default_factory=dict)
    visible: frozenset[int] = frozenset()
    in_use: frozenset[int] = frozenset()
    metadata: Metadata = field(default_factory=dict)


@dataclass(frozen=True)
class VocabChoice:
    """Header keys, and sentences that disclose how they were chosen."""

    metadata: Metadata
    notes: tuple[str, ...] = ()

"""A vocabulary as GGUF holds it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from .header import Metadata

PREFIX = "tokenizer.ggml."
MODEL, PRE, TOKENS, TYPES, SCORES, MERGES, CHARSMAP = (
    PREFIX + name
    for name in ("model", "pre", "tokens", "token_type", "scores", "merges", "precompiled_charsmap")
)
TEMPLATE = "tokenizer.chat_template"
RERANK_TEMPLATE = "tokenizer.chat_template.rerank"
NAME = "general.name"

# What GGUF has no keys for is written under this prefix, for other runtimes. llama.cpp does not read it.
OWN_PREFIX = "ggufpress.tokenizer."


def id_key(role: str) -> str:
    """The key of a special token's id. `seperator` is GGUF's spelling."""
    return f"{PREFIX}{ {'unk': 'unknown', 'sep': 'seperator', 'pad': 'padding'}.get(role, role) }_token_id"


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


def vocabulary_keys(metadata: Metadata) -> Metadata:
    """Every key that bears on token ids, chats or stopping."""
    # llama.cpp reads the two names to decide which tokens strip whitespace.
    return {
        key: value
        for key, value in metadata.items()
        if key in (NAME, "general.architecture")
        or (key.startswith(("tokenizer.", "ggufpress.")) and not key.startswith("ggufpress.source."))
    }

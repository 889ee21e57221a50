"""The distances at which the source's attention changes, from its config and not from the mapping."""

import re
from dataclasses import dataclass
from typing import Any

from ...convert.checkpoint.config import LARGEST_CONTEXT
from ...convert.checkpoint.defaults import resolve_config
from ...convert.checkpoint.sentences import sentence_length
from ...convert.mapping.families import text_config
from ...convert.mapping.rope import stretched_context
from ...core.documents import read_json
from ...core.errors import SourceError
from ...core.source import SourceFiles

USUAL_CONTEXT = 512
WINDOW_KEYS = ("sliding_window", "local_attention", "attention_chunk_size")
# With these, transformers goes by a token's place in the input and not by its position id.
NO_GAPS = ("alibi", "index_topk", "attention_chunk_size")
# These count their positions from the one after the padding id.
LATE_POSITIONS = re.compile("roberta|camembert|mpnet")


@dataclass(frozen=True)
class Lengths:
    """Past `short_context`, LongRoPE takes other factors. A model that `takes_positions` can skip some.

    `padding` is the token that RoBERTa gives no position, and that is therefore no part of a text.
    """

    context: int
    short_context: int
    windows: tuple[int, ...]
    takes_positions: bool
    padding: int | None


def source_settings(files: SourceFiles) -> tuple[str, dict[str, Any]]:
    """The text model's type and settings, with transformers' defaults if it knows the type."""
    config_type, written = text_config(read_json(files, "config.json"))
    try:
        return config_type, resolve_config(config_type, written).values
    except SourceError:
        return config_type, written


def source_lengths(files: SourceFiles) -> Lengths:
    config_type, settings = source_settings(files)
    context = settings.get("max_position_embeddings") or settings.get("n_positions") or USUAL_CONTEXT
    padding = settings.get("pad_token_id") if LATE_POSITIONS.search(config_type) else None
    if padding is not None:
        context -= padding + 1
    rope = settings.get("rope_parameters") or {}
    short_context = context = min(stretched_context(rope, context), sentence_length(files) or LARGEST_CONTEXT)
    if rope.get("rope_type") == "longrope":
        key = "original_max_position_embeddings"
        short_context = min(context, settings.get(key) or rope.get(key) or context)
    windows = {settings[key] for key in WINDOW_KEYS if type(settings.get(key)) is int}
    return Lengths(
        context,
        short_context,
        tuple(sorted(window for window in windows if 0 < window < context)),
        takes_positions=bool(rope or "n_positions" in settings) and not any(map(settings.get, NO_GAPS)),
        padding=padding,
    )

"""The distances at which the source's attention changes, from its config and not from the mapping."""

import re
from dataclasses import dataclass
from typing import Any

from ..core.documents import read_json
from ..core.source import SourceFiles
from .settings import resolved_settings, text_settings

USUAL_CONTEXT = 512
# A GGUF file holds no larger number for its context.
LARGEST_CONTEXT = 2**31 - 1
WINDOW_KEYS = ("sliding_window", "sliding_window_size", "local_attention", "attention_chunk_size")
# With these, transformers goes by a token's place in the input and not by its position id.
NO_GAPS = ("alibi", "index_topk", "indexer_budget", "attention_chunk_size")
# These count their positions from the one after the padding id.
LATE_POSITIONS = re.compile("roberta|camembert|mpnet")
# These give RoPE a time, a height and a width, even if their config does not say so.
IMAGE_POSITIONS = re.compile(r"qwen[\d_]+vl|qwen3_5|qwen4")


@dataclass(frozen=True)
class Lengths:
    context: int
    # The context that the config states, before YaRN stretches it. None if it states none.
    stated_context: int | None
    # That of the model itself, of which sentence-transformers may use less.
    whole_context: int
    # Past this, LongRoPE takes other factors.
    short_context: int
    windows: tuple[int, ...]
    # How many earlier tokens an indexer picks for each token, if there is one.
    indexed_tokens: int | None
    # Whether positions can be skipped.
    takes_positions: bool
    takes_image_positions: bool
    # The token that RoBERTa gives no position, and that is therefore no part of a text.
    padding: int | None


def source_lengths(files: SourceFiles) -> Lengths:
    model_type, written = text_settings(read_json(files, "config.json"))
    settings = resolved_settings(files) or written
    stated = settings.get("max_position_embeddings") or settings.get("n_positions")
    padding = settings.get("pad_token_id") if LATE_POSITIONS.search(model_type) else None
    if stated and padding is not None:
        stated -= padding + 1
    rope = settings.get("rope_parameters") or {}
    whole_context = _stretched(stated or USUAL_CONTEXT, rope)
    short_context = context = min(whole_context, _sentence_length(files) or whole_context)
    if rope.get("rope_type") == "longrope":
        key = "original_max_position_embeddings"
        short_context = min(context, settings.get(key) or rope.get(key) or context)
    windows = {settings[key] for key in WINDOW_KEYS if type(settings.get(key)) is int}
    has_three_axes = len(rope.get("mrope_section") or ()) == 3 or IMAGE_POSITIONS.match(model_type)
    return Lengths(
        context=context,
        stated_context=stated,
        whole_context=whole_context,
        short_context=short_context,
        windows=tuple(sorted(window for window in windows if 0 < window < context)),
        indexed_tokens=_indexed_tokens(settings),
        takes_positions=bool(rope or "n_positions" in settings) and not any(map(settings.get, NO_GAPS)),
        takes_image_positions=bool(has_three_axes),
        padding=padding,
    )


def _indexed_tokens(settings: dict[str, Any]) -> int | None:
    """DeepSeek-V4's indexer picks among groups of tokens."""
    picks = settings.get("index_topk") or settings.get("indexer_budget")
    group = (settings.get("compress_rates") or {}).get("compressed_sparse_attention", 1)
    return picks * group if picks else None


def _stretched(context: int, rope: dict[str, Any]) -> int:
    """YaRN's factor holds whether or not max_position_embeddings was raised with it."""
    if rope.get("rope_type") == "yarn" and rope.get("factor"):
        trained = rope.get("original_max_position_embeddings") or context
        context = max(context, int(min(trained * rope["factor"], LARGEST_CONTEXT)))
    return context


def _sentence_length(files: SourceFiles) -> int | None:
    """Where sentence-transformers cuts a text."""
    if "modules.json" not in files.sizes:
        return None
    for name, key in (
        ("sentence_bert_config.json", "max_seq_length"),
        ("tokenizer_config.json", "model_max_length"),
    ):
        length = read_json(files, name).get(key)
        if type(length) is int and length > 1:
            return length
    return None

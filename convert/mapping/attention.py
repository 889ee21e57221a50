"""Attention: the sizes of heads, the projections, and sliding windows."""

from dataclasses import dataclass

import numpy as np

from ...formats.header import flag, u32
from ...formats.mapped import IgnoredSetting
from ..checkpoint.lazy import Array
from .mapper import Block, Mapper

SLIDING, FULL = "sliding_attention", "full_attention"


@dataclass(frozen=True)
class Heads:
    """`width` is the model's, and `size` one head's."""

    width: int
    count: int
    kv_count: int
    size: int


def map_sizes(m: Mapper, context: int, own_head_size: bool = True) -> Heads:
    """The keys that every architecture has. Some take a head's size to be the width over their number."""
    config = m.config
    width = config.size("hidden_size")
    count = config.size("num_attention_heads")
    # Some configs with latent attention give the part of a head that rotates, which may be none.
    size = config.size("head_dim", 0, least=0) or width // count
    heads = Heads(width, count, config.size("num_key_value_heads", count), size)
    if count % heads.kv_count:
        config.refuse("num_key_value_heads", f"it must divide num_attention_heads ({count})")
    if not own_head_size and heads.size * count != width:
        config.refuse("num_attention_heads", f"llama.cpp needs heads that add up to the width ({width})")
    m.key("block_count", u32(config.size("num_hidden_layers")))
    m.key("context_length", u32(context))
    m.key("embedding_length", u32(width))
    m.key("attention.head_count", u32(count))
    m.key("attention.head_count_kv", u32(heads.kv_count))
    m.key("attention.key_length", u32(heads.size))
    m.key("attention.value_length", u32(heads.size))
    return heads


def paired_order(heads: int, size: int, rotating: int | None = None) -> Array:
    """transformers rotates element n with n + rotating / 2; some of llama.cpp's graphs rotate neighbours."""
    rotating = rotating or size
    head = np.concatenate([np.arange(rotating).reshape(2, -1).T.ravel(), np.arange(rotating, size)])
    order: Array = (size * np.arange(heads)[:, None] + head).ravel()
    return order


def map_attention(
    block: Block,
    heads: Heads,
    *,
    paired: int = 0,
    bias: bool = False,
    output_bias: bool = False,
    output: str = "o_proj",
    source: str = "self_attn",
) -> None:
    """So many elements at the start of each head of Q and K are `paired` for RoPE."""
    for letter, count in (("q", heads.count), ("k", heads.kv_count), ("v", heads.kv_count)):
        for part, tensor in block.module(f"{source}.{letter}_proj", (count * heads.size, heads.width), bias):
            if paired and letter != "v":
                tensor = tensor.outputs(paired_order(count, heads.size, paired), "paired for RoPE")
            block.put(f"attn_{letter}.{part}", tensor)
    block.copy("attn_output", f"{source}.{output}", (heads.width, heads.count * heads.size), output_bias)


def map_head_norms(block: Block, heads: Heads, plus: float = 0) -> None:
    block.copy("attn_q_norm", "self_attn.q_norm", (heads.size,), plus=plus)
    block.copy("attn_k_norm", "self_attn.k_norm", (heads.size,), plus=plus)


def map_window(m: Mapper, window: int, period: int | None, full_at: int = -1) -> list[bool]:
    """Which layers slide. Unless told, llama.cpp gives full attention to layer `full_at` of each `period`."""
    m.layer_kinds = m.config.per_layer("layer_types", SLIDING, FULL)
    sliding = [kind == SLIDING for kind in m.layer_kinds]
    usual = [n % period != full_at % period for n in range(len(sliding))] if period else None
    m.key("attention.sliding_window", u32(window))
    # Older runtimes take no list here, so it is written only where it is needed.
    pattern = None if sliding == usual else flag(sliding)
    m.key("attention.sliding_window_pattern", pattern, implied=flag(usual) if usual else None)
    return sliding


def ignore_window(m: Mapper) -> None:
    """For the architectures in which llama.cpp always attends to the whole context."""
    config = m.config
    config.accept("use_sliding_window", "max_window_layers")
    layers = config.size("num_hidden_layers")
    kinds = config.per_layer("layer_types", SLIDING, FULL) if config.get("layer_types") else None
    if not config.get("sliding_window") or (kinds and SLIDING not in kinds):
        return
    window = config.size("sliding_window")
    if window < config.size("max_position_embeddings"):
        m.ignored.append(
            IgnoredSetting(
                "sliding_window",
                f"llama.cpp ignores the sliding window of {window:,} tokens, and attends to all of them.",
                {"sliding_window": None} | ({"layer_types": [FULL] * layers} if kinds else {}),
                agrees_up_to=window,
            )
        )

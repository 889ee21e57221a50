"""Qwen2 and Qwen2.5: biases on Q, K and V."""

from ...formats.header import u32
from ..mapping.attention import Heads, ignore_window, map_attention
from ..mapping.ends import begin_decoder, map_decoder_ends
from ..mapping.feed_forward import map_gated
from ..mapping.mapper import Mapper
from ..mapping.rope import map_rope, read_rope
from .llama import map_norms


def map_weights(m: Mapper) -> None:
    m.config.accept("attention_bias")  # transformers gives Qwen2 its biases whatever this says.
    heads = begin(m, "qwen2", own_head_size=False)
    for block in m.blocks():
        map_norms(block, heads)
        map_attention(block, heads, bias=True)
        map_gated(block, heads.width, m.config.size("intermediate_size"))


def begin(m: Mapper, architecture: str, own_head_size: bool = True) -> Heads:
    heads = begin_decoder(m, architecture, own_head_size)
    m.config.require("hidden_act", "silu", "swish")
    m.key("feed_forward_length", u32(m.config.size("intermediate_size")))
    map_rope(m, read_rope(m, heads.size))
    ignore_window(m)
    map_decoder_ends(m)
    return heads

"""Qwen2 and Qwen2.5: biases on Q, K and V."""

from ...formats.header import u32
from ..mapping.attention import Heads, ignore_window, map_attention
from ..mapping.ends import begin_decoder, map_decoder_ends
from ..mapping.feed_forward import map_gated
from ..mapping.mapper import Mapper
from ..mapping.rope import SECTION_KEYS, map_rope, map_sections, read_rope
from .llama import map_norms

# transformers' defaults, in the vision models.
SECTIONS = {"qwen2vl": (16, 24, 24), "qwen3vl": (24, 20, 20), "qwen3vlmoe": (24, 20, 20)}


def map_weights(m: Mapper, architecture: str = "qwen2") -> None:
    m.config.accept("attention_bias")  # transformers gives Qwen2 its biases whatever this says.
    heads = begin(m, architecture, own_head_size=False)
    for block in m.blocks():
        map_norms(block, heads)
        map_attention(block, heads, bias=True)
        map_gated(block, heads.width, m.config.size("intermediate_size"))


def begin(m: Mapper, architecture: str, own_head_size: bool = True) -> Heads:
    heads = begin_decoder(m, architecture, own_head_size)
    m.config.require("hidden_act", "silu", "swish")
    m.key("feed_forward_length", u32(m.config.size("intermediate_size")))
    map_rope(m, rope := read_rope(m, heads.size, also=SECTION_KEYS if architecture in SECTIONS else ()))
    if architecture in SECTIONS:
        map_sections(m, rope, SECTIONS[architecture], interleaved=architecture != "qwen2vl")
    ignore_window(m)
    map_decoder_ends(m)
    return heads

"""Qwen3: a norm on each head of Q and K."""

from ..mapping.attention import map_attention, map_head_norms
from ..mapping.feed_forward import map_gated
from ..mapping.mapper import Mapper
from . import llama, qwen2


def map_weights(m: Mapper) -> None:
    heads = qwen2.begin(m, "qwen3")
    m.config.require("attention_bias", False)
    for block in m.blocks():
        llama.map_norms(block, heads)
        map_attention(block, heads)
        map_head_norms(block, heads)
        map_gated(block, heads.width, m.config.size("intermediate_size"))

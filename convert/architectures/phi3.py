"""Phi-3 and Phi-4: fused projections, LongRoPE, and heads that may rotate in part."""

from ...formats.header import u32
from ..mapping.attention import ignore_window
from ..mapping.ends import begin_decoder, map_decoder_ends
from ..mapping.mapper import Mapper
from ..mapping.rope import map_rope, read_rope
from .llama import map_norms


def map_weights(m: Mapper) -> None:
    heads = begin_decoder(m, "phi3", own_head_size=False)
    width = heads.width
    inner = m.config.size("intermediate_size")
    m.config.require("hidden_act", "silu", "swish")
    m.key("feed_forward_length", u32(inner))
    map_rope(m, read_rope(m, heads.size, ("default", "longrope"), partial=True))
    ignore_window(m)
    m.free_keys.add("phi3.attention.sliding_window")  # llama.cpp reads it, and then switches it off.
    map_decoder_ends(m)
    for block in m.blocks():
        map_norms(block, heads)
        block.copy("attn_qkv", "self_attn.qkv_proj", (width + 2 * heads.kv_count * heads.size, width))
        block.copy("attn_output", "self_attn.o_proj", (width, width))
        block.copy("ffn_up", "mlp.gate_up_proj", (2 * inner, width))
        block.copy("ffn_down", "mlp.down_proj", (width, inner))

"""LFM3: LFM2 with sliding windows, a gate for each head, and norms after each part."""

import numpy as np

from ...formats.header import f32, flag, u32
from ..checkpoint.lazy import computed
from ..checkpoint.weights import renames
from ..mapping.attention import FULL, SLIDING, map_attention, map_head_norms
from ..mapping.ends import Ends, begin_decoder, map_decoder_ends
from ..mapping.mapper import Mapper
from ..mapping.rope import map_rope, read_rope
from . import lfm2

RENAMES = renames({r"self_attn\.gate_proj": "self_attn.g_proj"})
CONVOLUTION = "conv"


def map_weights(m: Mapper) -> None:
    config = m.config
    heads = begin_decoder(m, "lfm3")
    width, inner, taps = heads.width, config.size("intermediate_size"), config.size("conv_L_cache")
    config.require("conv_bias", False)
    config.require("attention_bias", False)
    config.require("use_attention_gate", True)
    kinds = m.layer_kinds = config.per_layer("layer_types", CONVOLUTION, SLIDING, FULL)
    if SLIDING not in kinds or FULL not in kinds:
        config.refuse("layer_types", "llama.cpp runs LFM3 only with both sliding and full attention")
    m.key("attention.head_count_kv", u32([heads.kv_count * (kind != CONVOLUTION) for kind in kinds]))
    m.key("attention.sliding_window", u32(config.size("sliding_window")))
    m.key("attention.sliding_window_pattern", flag([kind == SLIDING for kind in kinds]))
    m.key("feed_forward_length", u32(inner))
    m.key("shortconv.l_cache", u32(taps))
    _map_positions(m, heads.size)
    map_decoder_ends(m, names=Ends(norm="embedding_norm", epsilon="norm_eps"))
    for block in m.blocks():
        block.copy("attn_norm", "operator_norm", (width,))
        if kinds[block.index] == CONVOLUTION:
            lfm2.map_convolution(block, width, taps)
        else:
            map_attention(block, heads)
            map_head_norms(block, heads)
            block.copy("attn_gate", "self_attn.g_proj", (heads.count, width))
        lfm2.map_feed_forward(block, width, inner)
        if config.get("use_sandwich_norm"):
            block.copy("post_attention_norm", "post_operator_norm", (width,))
            block.copy("post_ffw_norm", "post_ffn_norm", (width,))


def _map_positions(m: Mapper, size: int) -> None:
    full = read_rope(m, size, ("default", "proportional"), FULL)
    map_rope(m, full)
    if full.type == "default":  # llama.cpp wants the divisors in any case.
        m.put("rope_freqs.weight", computed(np.ones(size // 2), "ones"))
    m.key("rope.freq_base_swa", f32(read_rope(m, size, ("default",), SLIDING).base))

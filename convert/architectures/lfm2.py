"""LFM2: short gated convolutions, with attention in some layers."""

import math

from ...formats.header import u32
from ..checkpoint.config import Config
from ..mapping.attention import FULL, map_attention
from ..mapping.ends import Ends, begin_decoder, map_decoder_ends
from ..mapping.mapper import Block, Mapper
from ..mapping.rope import map_rope, read_rope


def map_weights(m: Mapper) -> None:
    config = m.config
    heads = begin_decoder(m, "lfm2", own_head_size=False)
    width = heads.width
    inner = _inner_size(config)
    taps = config.size("conv_L_cache")
    config.require("conv_bias", False)
    config.accept("full_attn_idxs")
    m.layer_kinds = config.per_layer("layer_types", "conv", FULL)
    m.key("attention.head_count_kv", u32([heads.kv_count * (kind == FULL) for kind in m.layer_kinds]))
    m.key("feed_forward_length", u32(inner))
    m.key("vocab_size", u32(config.size("vocab_size")))
    m.key("shortconv.l_cache", u32(taps))
    map_rope(m, read_rope(m, heads.size))
    map_decoder_ends(m, names=Ends(norm="embedding_norm", target_norm="token_embd_norm", epsilon="norm_eps"))
    for block in m.blocks():
        block.copy("attn_norm", "operator_norm", (width,))
        if m.layer_kinds[block.index] == FULL:
            map_attention(block, heads, output="out_proj")
            block.copy("attn_q_norm", "self_attn.q_layernorm", (heads.size,))
            block.copy("attn_k_norm", "self_attn.k_layernorm", (heads.size,))
        else:
            map_convolution(block, width, taps)
        map_feed_forward(block, width, inner)


def map_convolution(block: Block, width: int, taps: int) -> None:
    kernel = block.take("conv.conv.weight", (width, 1, taps))
    block.put("shortconv.conv.weight", kernel.reshaped(width, taps), "F32")
    block.copy("shortconv.in_proj", "conv.in_proj", (3 * width, width))
    block.copy("shortconv.out_proj", "conv.out_proj", (width, width))


def map_feed_forward(block: Block, width: int, inner: int) -> None:
    block.copy("ffn_norm", "ffn_norm", (width,))
    block.copy("ffn_gate", "feed_forward.w1", (inner, width))
    block.copy("ffn_up", "feed_forward.w3", (inner, width))
    block.copy("ffn_down", "feed_forward.w2", (width, inner))


def _inner_size(config: Config) -> int:
    config.accept("block_ffn_dim_multiplier", "block_mlp_init_scale", "block_out_init_scale")
    size = config.size("intermediate_size")
    multiple = config.size("block_multiple_of")
    if not config.get("block_auto_adjust_ff_dim"):
        return size
    if config.get("block_ffn_dim_multiplier") is None:
        return 2 * size // 3
    return math.ceil(int(config.number("block_ffn_dim_multiplier") * (2 * size // 3)) / multiple) * multiple

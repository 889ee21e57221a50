"""Bamba: Mamba-2, with attention in some layers, which rotates half of each head."""

import math

from ...formats.header import flag, u32
from ..mapping.attention import FULL, map_attention
from ..mapping.ends import Ends, begin_decoder, map_decoder_ends
from ..mapping.feed_forward import map_gated
from ..mapping.mamba import Mamba, map_mamba, map_mamba_sizes
from ..mapping.mapper import Block, Mapper
from ..mapping.rope import map_rope, read_rope

MAMBA = "linear_attention"


def map_weights(m: Mapper) -> None:
    config = m.config
    attending = config.get("attn_layer_indices", [])
    kinds = [FULL if n in attending else MAMBA for n in range(config.size("num_hidden_layers"))]
    width, inner = config.size("hidden_size"), config.size("intermediate_size")
    for block in blocks_with_mixers(m, kinds, rotates=True, last_norm="final_layernorm"):
        block.copy("ffn_norm", "pre_ff_layernorm", (width,))
        map_gated(block, width, inner, "feed_forward", bias=config.get("mlp_bias"))
    m.key("feed_forward_length", u32(inner))


def blocks_with_mixers(m: Mapper, kinds: list[str], *, rotates: bool, last_norm: str) -> list[Block]:
    """Map everything but the feed-forward layers."""
    config = m.config
    heads = begin_decoder(m, "granitehybrid")
    config.require("hidden_act", "silu", "swish")
    config.require("mamba_expand", 2)
    config.require("mamba_proj_bias", False)
    config.require("time_step_limit", [0, math.inf], [0, {"__float__": "Infinity"}])
    config.accept("mamba_chunk_size", "num_logits_to_keep", "rope_parameters")
    keys = ("mamba_n_heads", "mamba_d_head", "mamba_n_groups", "mamba_d_state", "mamba_d_conv")
    mamba = Mamba._make([*map(config.size, keys), config.get("mamba_conv_bias")])
    map_mamba_sizes(m, mamba)
    m.layer_kinds = kinds
    m.key("attention.head_count_kv", u32([heads.kv_count * (kind == FULL) for kind in kinds]))
    m.key("rope.scaling.finetuned", flag(rotates), implied=flag(True))  # Here it switches RoPE on.
    rope = read_rope(m, heads.size, partial=True) if rotates else None
    if rope:
        map_rope(m, rope)
    else:
        m.free_keys |= {
            f"{m.architecture}.{key}" for key in ("context_length", "rope.dimension_count", "rope.freq_base")
        }
    map_decoder_ends(m, names=Ends(norm=last_norm))
    blocks, bias = m.blocks(), config.get("attention_bias")
    for block in blocks:
        block.copy("attn_norm", "input_layernorm", (heads.width,))
        if kinds[block.index] == FULL:
            # llama.cpp's converter pairs whole heads even without RoPE, where any order does.
            map_attention(block, heads, paired=rope.size if rope else heads.size, bias=bias, output_bias=bias)
        else:
            map_mamba(block, mamba, heads.width, "mamba")
    return blocks

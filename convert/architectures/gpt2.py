"""GPT-2: learned positions, and matrices that are stored transposed."""

import math

import numpy as np
from numpy.typing import ArrayLike

from ...formats.header import f32, u32
from ..mapping.ends import begin_decoder, map_embedding, own_head
from ..mapping.feed_forward import require_tanh_gelu
from ..mapping.mapper import Block, Mapper


def map_weights(m: Mapper) -> None:
    config = m.config
    heads = begin_decoder(m, "gpt2", own_head_size=False)
    width = heads.width
    inner = config.size("n_inner", 4 * heads.width)
    require_tanh_gelu(m, "activation_function")
    config.require("add_cross_attention", False)
    config.accept("reorder_and_upcast_attn")
    m.key("feed_forward_length", u32(inner))
    m.key("attention.layer_norm_epsilon", f32(config.number("layer_norm_epsilon")))

    map_embedding(m, "wte.weight")
    m.put("position_embd.weight", m.take("wpe.weight", (config.size("n_positions"), width)), fixed_type="F32")
    m.copy("output_norm", "ln_f", (width,), bias=True)
    head = own_head(m, "wte.weight")
    if head:
        m.put("output.weight", head)
    m.skip(r"h\.\d+\.attn\.(masked_)?bias")  # The causal mask, which older transformers saved.

    # llama.cpp always divides the scores by the root of the head's size. Q makes up for any other scale.
    scale = 1.0 if config.get("scale_attn_weights") else math.sqrt(heads.size)
    by_depth = config.get("scale_attn_by_inverse_layer_idx")
    for block in m.blocks("h"):
        block.copy("attn_norm", "ln_1", (width,), bias=True)
        block.copy("ffn_norm", "ln_2", (width,), bias=True)
        query_scale = scale / (block.index + 1) if by_depth else scale
        factors = 1.0 if query_scale == 1 else np.repeat([query_scale, 1.0, 1.0], width)
        _map_conv1d(block, "attn_qkv", "attn.c_attn", (width, 3 * width), factors)
        _map_conv1d(block, "attn_output", "attn.c_proj", (width, width))
        _map_conv1d(block, "ffn_up", "mlp.c_fc", (width, inner))
        _map_conv1d(block, "ffn_down", "mlp.c_proj", (inner, width))


def _map_conv1d(
    block: Block, target: str, source: str, shape: tuple[int, int], factors: ArrayLike = 1.0
) -> None:
    block.put(f"{target}.weight", block.take(f"{source}.weight", shape).transposed().times(factors))
    block.put(f"{target}.bias", block.take(f"{source}.bias", shape[1:]).times(factors))

"""Qwen3-Next: Qwen3.5 with experts, whose delta nets keep the projections of each key head together."""

import numpy as np

from ...formats.header import u32
from ..mapping.mapper import Block, Mapper
from . import qwen3_5, qwen3_5_moe


def map_weights(m: Mapper) -> None:
    qwen3_5_moe.map_experts_of(m, qwen3_5.blocks_with_attention(m, "qwen3next", _map_delta_net))
    m.config.require("decoder_sparse_step", 1)
    m.key("feed_forward_length", u32(m.config.size("intermediate_size")))


def _map_delta_net(block: Block, width: int) -> None:
    config = block.model.config
    size = config.size("linear_key_head_dim")
    kernel = config.size("linear_conv_kernel_dim")
    key_heads = config.size("linear_num_key_heads")
    value_heads = config.size("linear_num_value_heads")
    keys, values = 2 * key_heads * size, value_heads * size
    mixed = block.take("linear_attn.in_proj_qkvz.weight", (keys + 2 * values, width))
    by_head = np.arange(mixed.height).reshape(key_heads, -1)
    *inputs, gate = (
        part.ravel() for part in np.split(by_head, [size, 2 * size, 2 * size + values // key_heads], axis=1)
    )
    block.put("attn_qkv.weight", mixed.outputs(np.concatenate(inputs), "Q, K and V"))
    block.put("attn_gate.weight", mixed.outputs(gate, "the gate"))
    block.copy("ssm_ba", "linear_attn.in_proj_ba", (2 * value_heads, width))
    block.put("ssm_dt.bias", block.take("linear_attn.dt_bias", (value_heads,)))
    block.put(
        "ssm_a",
        block.take("linear_attn.A_log", (value_heads,)).apply("negated exponential", lambda a: -np.exp(a)),
    )
    taps = block.take("linear_attn.conv1d.weight", (keys + values, 1, kernel))
    block.put("ssm_conv1d.weight", taps.reshaped(keys + values, kernel), fixed_type="F32")
    block.copy("ssm_norm", "linear_attn.norm", (size,))
    block.copy("ssm_out", "linear_attn.out_proj", (width, values))

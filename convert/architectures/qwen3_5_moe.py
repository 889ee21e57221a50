"""Qwen3.5 with experts, and one shared expert behind a gate."""

from ...formats.header import u32
from ..mapping.feed_forward import map_expert_sizes, map_experts, map_gated
from ..mapping.mapper import Block, Mapper
from .qwen3_5 import blocks_with_attention

CONFIG_TYPE = "qwen3_5_moe_text"


def map_weights(m: Mapper) -> None:
    map_experts_of(m, blocks_with_attention(m, "qwen35moe"))


def map_experts_of(m: Mapper, blocks: list[Block]) -> None:
    m.config.require("mlp_only_layers", [])
    m.config.require("norm_topk_prob", True)
    experts = map_expert_sizes(m, "num_experts", "moe_intermediate_size")
    shared = m.config.size("shared_expert_intermediate_size")
    m.key("expert_feed_forward_length", u32(experts.inner))
    m.key("expert_shared_feed_forward_length", u32(shared))
    for block in blocks:
        block.copy("ffn_gate_inp", "mlp.gate", (experts.count, experts.width))
        map_experts(block, experts)
        gate = block.take("mlp.shared_expert_gate.weight", (1, experts.width))
        block.put("ffn_gate_inp_shexp.weight", gate.reshaped(experts.width))
        map_gated(block, experts.width, shared, "mlp.shared_expert", "_shexp")

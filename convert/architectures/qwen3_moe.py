"""Qwen3 with experts in every layer."""

from ...formats.header import u32
from ...formats.mapped import IgnoredSetting
from ..mapping.attention import map_attention, map_head_norms
from ..mapping.feed_forward import map_expert_sizes, map_experts
from ..mapping.mapper import Mapper
from . import llama, qwen3


def map_weights(m: Mapper, architecture: str = "qwen3moe") -> None:
    heads = qwen3.begin(m, architecture)
    m.config.require("decoder_sparse_step", 1)
    m.config.require("mlp_only_layers", [])
    experts = map_expert_sizes(m, "num_experts", "moe_intermediate_size")
    m.key("expert_feed_forward_length", u32(experts.inner))
    if not m.config.get("norm_topk_prob", True):
        description = "llama.cpp scales the chosen experts' weights to a sum of 1, and the source does not."
        m.ignored.append(IgnoredSetting("norm_topk_prob", description, {"norm_topk_prob": True}))
    for block in m.blocks():
        llama.map_norms(block, heads)
        map_attention(block, heads)
        map_head_norms(block, heads)
        block.copy("ffn_gate_inp", "mlp.gate", (experts.count, heads.width))
        map_experts(block, experts, inputs_first=None if architecture == "qwen3vlmoe" else False)

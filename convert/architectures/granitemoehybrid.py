"""Granite 4: Bamba's layers with Granite's multipliers, a shared expert, and perhaps routed ones."""

from ...formats.header import u32
from ..checkpoint.weights import renames
from ..mapping.attention import FULL
from ..mapping.feed_forward import map_expert_sizes, map_experts
from ..mapping.mapper import Block, Mapper
from . import bamba, granite

RENAMES = renames({
    r"block_sparse_moe\.input_linear\.weight": "block_sparse_moe.experts.gate_up_proj",
    r"block_sparse_moe\.output_linear\.weight": "block_sparse_moe.experts.down_proj",
    r"router\.layer": "router",
})  # fmt: skip


def map_weights(m: Mapper) -> None:
    config = m.config
    kinds = config.per_layer("layer_types", bamba.MAMBA, FULL)
    rotates = config.get("position_embedding_type") == "rope"
    blocks = bamba.blocks_with_mixers(m, kinds, rotates=rotates, last_norm="norm")
    granite.map_multipliers(m)
    config.accept("intermediate_size", "num_experts_per_tok")
    width, shared = config.size("hidden_size"), config.size("shared_intermediate_size")
    experts = None
    if config.size("num_local_experts", 0, least=0):
        experts = map_expert_sizes(m, "num_local_experts", "intermediate_size")
        m.key("expert_shared_feed_forward_length", u32(shared))
    m.key("feed_forward_length", u32(experts.inner if experts else shared))
    for block in blocks:
        block.copy("ffn_norm", "post_attention_layernorm", (width,))
        _map_shared(block, width, shared, "_shexp" if experts else "")
        if experts:
            block.copy("ffn_gate_inp", "block_sparse_moe.router", (experts.count, width))
            map_experts(block, experts, "block_sparse_moe.experts")


def _map_shared(block: Block, width: int, inner: int, suffix: str) -> None:
    joint = block.take("shared_mlp.input_linear.weight", (2 * inner, width))
    block.put(f"ffn_gate{suffix}.weight", joint.outputs(range(inner), "first half"))
    block.put(f"ffn_up{suffix}.weight", joint.outputs(range(inner, 2 * inner), "second half"))
    block.copy(f"ffn_down{suffix}", "shared_mlp.output_linear", (width, inner))

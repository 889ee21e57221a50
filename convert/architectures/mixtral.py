"""Mixtral: Mistral with experts."""

from ..mapping.attention import ignore_window, map_attention
from ..mapping.feed_forward import map_expert_sizes, map_experts
from ..mapping.mapper import Mapper
from . import llama


def map_weights(m: Mapper) -> None:
    heads = llama.begin(m, "llama")
    ignore_window(m)
    experts = map_expert_sizes(m, "num_local_experts", "intermediate_size")
    for block in m.blocks():
        llama.map_norms(block, heads)
        map_attention(block, heads, paired=heads.size)
        source = "mlp" if block.has("mlp.gate.weight") else "block_sparse_moe"
        block.copy("ffn_gate_inp", f"{source}.gate", (experts.count, heads.width))
        map_experts(block, experts, f"{source}.experts", ("w1", "w3", "w2"))

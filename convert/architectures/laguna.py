"""poolside's Laguna: gated attention whose layers differ in their heads and their RoPE, and experts."""

from dataclasses import replace

from ...formats.header import f32, u32
from ..checkpoint.config import whole_number
from ..checkpoint.weights import renames
from ..mapping.attention import FULL, SLIDING, map_attention, map_head_norms, map_window
from ..mapping.ends import begin_decoder, map_decoder_ends
from ..mapping.feed_forward import (
    map_biased_router,
    map_dense_layers,
    map_experts,
    map_gated,
    map_normed_sigmoid_routing,
)
from ..mapping.mapper import Mapper
from ..mapping.rope import map_rope, read_rope
from .llama import map_norms

RENAMES = renames({r"experts\.(e_score_correction_bias)": r"gate.\1", "shared_expert": "shared_experts"})


def map_weights(m: Mapper) -> None:
    config = m.config
    heads = begin_decoder(m, "laguna")
    config.require("hidden_act", "silu", "swish")
    config.require("attention_bias", False)
    config.require("moe_router_logit_softcapping", 0)
    counts = [
        whole_number("num_attention_heads_per_layer", n) for n in config.get("num_attention_heads_per_layer")
    ]
    m.key("attention.head_count", u32(counts))
    _map_positions(m, heads.size)
    map_decoder_ends(m)
    experts, dense = map_normed_sigmoid_routing(m, "moe_routed_scaling_factor"), map_dense_layers(m)
    inner, shared = config.size("intermediate_size"), config.size("shared_expert_intermediate_size")
    m.key("feed_forward_length", u32(inner))
    m.key("expert_shared_feed_forward_length", u32(shared))
    gates_a_head = 1 if config.get("gating") in (True, "per-head") else heads.size
    for block, count in zip(m.blocks(), counts, strict=True):
        map_norms(block, heads)
        map_attention(block, replace(heads, count=count))
        map_head_norms(block, heads)
        block.copy("attn_gate", "self_attn.g_proj", (count * gates_a_head, heads.width))
        if block.index < dense:
            map_gated(block, heads.width, inner)
            continue
        map_biased_router(block, experts)
        map_experts(block, experts)
        map_gated(block, heads.width, shared, "mlp.shared_experts", "_shexp")


def _map_positions(m: Mapper, size: int) -> None:
    """With any window in the file, llama.cpp lets three of four layers slide unless it is told otherwise."""
    map_rope(m, read_rope(m, size, layer_type=FULL, partial=True))
    m.config.accept("sliding_window")
    if SLIDING in m.config.per_layer("layer_types", SLIDING, FULL):
        map_window(m, m.config.size("sliding_window"), period=4, full_at=0)
        sliding = read_rope(m, size, ("default",), SLIDING, partial=True)
        m.key("rope.freq_base_swa", f32(sliding.base))
        m.key("rope.dimension_count_swa", u32(sliding.size))

"""Llama 4: attention in chunks, every fourth layer without RoPE, and experts beside a shared one."""

from ...formats.header import u32
from ..mapping.attention import FULL, map_attention
from ..mapping.ends import begin_decoder, map_decoder_ends
from ..mapping.feed_forward import map_expert_sizes, map_experts, map_gated
from ..mapping.mapper import Mapper
from ..mapping.rope import map_rope, read_rope
from . import llama

CONFIG_TYPE = "llama4_text"
FIXED = {"attention_chunk_size": 8192, "floor_scale": 8192, "attn_scale": 0.1, "no_rope_layer_interval": 4}
# llama.cpp knows Maverick, which has no norm on Q and K, by this.
EXPERTS_OF_MAVERICK = 128


def map_weights(m: Mapper) -> None:
    config = m.config
    heads = begin_decoder(m, "llama4")
    config.require("hidden_act", "silu", "swish")
    config.require("attention_bias", False)
    config.require("attn_temperature_tuning", True, 4)
    for key, value in FIXED.items():
        config.require(key, value)
    experts = map_expert_sizes(m, "num_local_experts", "intermediate_size")
    step = config.size("interleave_moe_layer_step")
    config.require("use_qk_norm", experts.count != EXPERTS_OF_MAVERICK)
    blocks = m.blocks()
    inner = config.size("intermediate_size_mlp")
    rotating = [int((block.index + 1) % 4 != 0) for block in blocks]
    config.require("no_rope_layers", rotating)
    config.require("layer_types", ["chunked_attention" if rotates else FULL for rotates in rotating])
    config.require("moe_layers", list(range(step - 1, len(blocks), step)))

    m.key("feed_forward_length", u32(inner))
    m.key("expert_feed_forward_length", u32(experts.inner))
    m.key("interleave_moe_layer_step", u32(step))
    m.key("vocab_size", u32(config.size("vocab_size")))
    map_rope(m, read_rope(m, heads.size, ("default", "llama3")))
    map_decoder_ends(m)
    for block in blocks:
        llama.map_norms(block, heads)
        map_attention(block, heads)
        if (block.index + 1) % step:
            map_gated(block, heads.width, inner, "feed_forward")
            continue
        block.copy("ffn_gate_inp", "feed_forward.router", (experts.count, heads.width))
        map_experts(block, experts, "feed_forward.experts", inputs_first=True)
        map_gated(block, heads.width, experts.inner, "feed_forward.shared_expert", "_shexp")

"""Ministral 3 and Devstral 2: Mistral with YaRN, whose queries grow with their position."""

from ...formats.header import f32, u32
from ..mapping.attention import ignore_window, map_attention
from ..mapping.ends import begin_decoder, map_decoder_ends
from ..mapping.feed_forward import map_gated
from ..mapping.mapper import Mapper
from ..mapping.rope import RUNTIME_YARN, map_rope, read_rope
from . import llama

GROWTH = "llama_4_scaling_beta"


def map_weights(m: Mapper) -> None:
    config = m.config
    heads = begin_decoder(m, "mistral3")
    config.require("hidden_act", "silu", "swish")
    m.key("feed_forward_length", u32(inner := config.size("intermediate_size")))
    m.key("vocab_size", u32(config.size("vocab_size")))
    map_rope(m, rope := read_rope(m, heads.size, ("yarn",), also=(GROWTH, "max_position_embeddings")))
    if rope.parameters.get("mscale") == rope.parameters.get(
        "mscale_all_dim"
    ) == 1 and not rope.parameters.get("attention_factor"):
        # The same amplitude, in the key that published files have.
        m.metadata.pop("mistral3.rope.scaling.attn_factor", None)
        m.key("rope.scaling.yarn_log_multiplier", f32(1.0))
    for key in ("beta_fast", "beta_slow"):
        m.key(f"rope.scaling.yarn_{key}", None, implied=f32(RUNTIME_YARN[key]))
    m.key("attention.temperature_scale", f32(rope.number(GROWTH) if rope.parameters.get(GROWTH) else 0.0))
    ignore_window(m)
    map_decoder_ends(m)
    for block in m.blocks():
        llama.map_norms(block, heads)
        map_attention(block, heads, paired=heads.size)
        map_gated(block, heads.width, inner)

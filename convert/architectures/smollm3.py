"""SmolLM3: Llama in which every fourth layer has no RoPE."""

from ...formats.mapped import IgnoredSetting
from ..mapping.attention import map_attention
from ..mapping.feed_forward import map_gated
from ..mapping.mapper import Mapper
from . import llama, qwen2

RUNTIME_INTERVAL = 4


def map_weights(m: Mapper) -> None:
    heads = qwen2.begin(m, "smollm3")
    m.config.require("attention_bias", False)
    m.config.require("mlp_bias", False)
    blocks = m.blocks()
    for block in blocks:
        llama.map_norms(block, heads)
        map_attention(block, heads, paired=heads.size)
        map_gated(block, heads.width, m.config.size("intermediate_size"))

    m.config.accept("no_rope_layer_interval")

    rotating = [int((block.index + 1) % RUNTIME_INTERVAL != 0) for block in blocks]
    if m.config.per_layer("no_rope_layers", 0, 1) != rotating:
        description = "llama.cpp leaves RoPE out of every fourth layer, and the source out of others."
        m.ignored.append(IgnoredSetting("no_rope_layers", description, {"no_rope_layers": rotating}))

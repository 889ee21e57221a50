"""Llama, with every RoPE scaling, and the models that are saved as one (SmolLM2, CodeLlama, Yi)."""

from dataclasses import replace

from ...formats.header import u32
from ..checkpoint.config import whole_number
from ..mapping.attention import Heads, map_attention
from ..mapping.ends import begin_decoder, map_decoder_ends
from ..mapping.feed_forward import map_gated
from ..mapping.mapper import Block, Mapper
from ..mapping.rope import WITH_DIVISORS, map_rope, read_rope

# From the settings that may differ by layer to their keys.
BY_LAYER = {"num_key_value_heads": "attention.head_count_kv", "intermediate_size": "feed_forward_length"}


def map_weights(m: Mapper, architecture: str = "llama") -> None:
    config = m.config
    # llama.cpp takes sizes that differ by layer only in the architecture of NVIDIA's pruned Llamas.
    is_uneven = architecture == "llama" and bool(config.get("per_layer_config"))
    heads = begin(m, "deci" if is_uneven else architecture)
    sizes = {key: [config.size(key, heads.count)] * config.size("num_hidden_layers") for key in BY_LAYER}
    if is_uneven:
        _map_sizes_by_layer(m, sizes)
    # Models that were renamed to Llama keep this, and neither transformers nor llama.cpp applies it.
    config.accept("sliding_window")
    bias = config.get("attention_bias", False)
    for block, kv_count, inner in zip(m.blocks(), *sizes.values(), strict=True):
        map_norms(block, heads)
        own = replace(heads, kv_count=kv_count)
        map_attention(block, own, paired=heads.size, bias=bias, output_bias=bias)
        map_gated(block, heads.width, inner, bias=config.get("mlp_bias", False))


def _map_sizes_by_layer(m: Mapper, sizes: dict[str, list[int]]) -> None:
    for layer, changes in m.config.get("per_layer_config").items():
        for key, size in changes.items():
            if key not in BY_LAYER:
                m.config.refuse(
                    "per_layer_config", f"llama.cpp lets only {' and '.join(BY_LAYER)} differ by layer"
                )
            sizes[key][int(layer)] = whole_number(key, size)
    for setting, key in BY_LAYER.items():
        m.key(key, u32(sizes[setting]))


def begin(m: Mapper, architecture: str) -> Heads:
    heads = begin_decoder(m, architecture)
    m.config.require("hidden_act", "silu", "swish")
    m.key("feed_forward_length", u32(m.config.size("intermediate_size")))
    m.key("vocab_size", u32(m.config.size("vocab_size")))
    map_rope(m, read_rope(m, heads.size, WITH_DIVISORS), takes_divisors=True)
    map_decoder_ends(m)
    return heads


def map_norms(block: Block, heads: Heads) -> None:
    block.copy("attn_norm", "input_layernorm", (heads.width,))
    block.copy("ffn_norm", "post_attention_layernorm", (heads.width,))

"""Llama, with every RoPE scaling, and the models that are saved as one (SmolLM2, CodeLlama, Yi)."""

from ...formats.header import u32
from ..mapping.attention import Heads, map_attention
from ..mapping.ends import begin_decoder, map_decoder_ends
from ..mapping.feed_forward import map_gated
from ..mapping.mapper import Block, Mapper
from ..mapping.rope import WITH_DIVISORS, map_rope, read_rope


def map_weights(m: Mapper, architecture: str = "llama") -> None:
    heads = begin(m, architecture)
    # Models that were renamed to Llama keep this, and neither transformers nor llama.cpp applies it.
    m.config.accept("sliding_window")
    bias = m.config.get("attention_bias", False)
    mlp_bias = m.config.get("mlp_bias", False)
    for block in m.blocks():
        map_norms(block, heads)
        map_attention(block, heads, paired=True, bias=bias, output_bias=bias)
        map_gated(block, heads.width, m.config.size("intermediate_size"), bias=mlp_bias)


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

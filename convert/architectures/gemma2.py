"""Gemma 2: norms on both sides of each part, stored less one; softcaps; alternating windows."""

import math

from ...formats.header import f32, u32
from ..mapping.attention import Heads, map_window
from ..mapping.ends import begin_decoder, map_embedding
from ..mapping.feed_forward import map_gated, require_tanh_gelu
from ..mapping.mapper import Block, Mapper
from ..mapping.rope import map_rope, read_rope

LAYERS_OF_27B = 46
# llama.cpp always caps. Under a cap this high, tanh is the identity to the last bit of a float.
NO_CAP = 2.0**20
NORMS = {
    "attn_norm": "input_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}


def map_weights(m: Mapper) -> None:
    config = m.config
    heads = begin(m, "gemma2")
    rope = read_rope(m, heads.size)
    map_rope(m, rope)
    m.key("rope.freq_base_swa", None, implied=f32(rope.base))
    config.accept("sliding_window_size")
    map_window(m, config.size("sliding_window", config.size("max_position_embeddings")), period=2)
    m.key("attention.sliding_window", None, implied=u32(4096))
    m.key("attn_logit_softcapping", f32(config.number("attn_logit_softcapping", NO_CAP)), implied=f32(50.0))
    m.key("final_logit_softcapping", f32(config.number("final_logit_softcapping", NO_CAP)), implied=f32(30.0))
    m.key("attention.layer_norm_rms_epsilon", f32(config.number("rms_norm_eps")))

    config.require("tie_word_embeddings", True)
    map_embedding(m, "embed_tokens.weight")
    m.skip(r"lm_head\.weight", "the saved copy of the tied output head")
    m.copy("output_norm", "norm", (heads.width,), plus=1)
    scale = query_scale(m, heads, LAYERS_OF_27B)
    queries = heads.count * heads.size
    for block in m.blocks():
        map_norms(block, heads.width, plus=1)
        query = block.take("self_attn.q_proj.weight", (queries, heads.width))
        block.put("attn_q.weight", query.times(scale))
        block.copy("attn_k", "self_attn.k_proj", (heads.kv_count * heads.size, heads.width))
        block.copy("attn_v", "self_attn.v_proj", (heads.kv_count * heads.size, heads.width))
        block.copy("attn_output", "self_attn.o_proj", (heads.width, queries))
        map_gated(block, heads.width, config.size("intermediate_size"))


def begin(m: Mapper, architecture: str) -> Heads:
    heads = begin_decoder(m, architecture)
    require_tanh_gelu(m, "hidden_activation")
    m.config.require("attention_bias", False)
    m.key("feed_forward_length", u32(m.config.size("intermediate_size")))
    return heads


def map_norms(block: Block, width: int, plus: float) -> None:
    for target, source in NORMS.items():
        block.copy(target, source, (width,), plus=plus)


def query_scale(m: Mapper, heads: Heads, layers_of_27b: int) -> float:
    """llama.cpp has no key for query_pre_attn_scalar, and guesses it from the depth. This fixes the guess."""
    guess = heads.width // heads.count if m.config.size("num_hidden_layers") == layers_of_27b else heads.size
    return math.sqrt(guess / m.config.number("query_pre_attn_scalar"))

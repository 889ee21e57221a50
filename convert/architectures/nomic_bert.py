"""Nomic Embed: BERT with RoPE, a gated feed-forward layer and no biases in its matrices."""

from ...formats.header import f32, u32
from ..mapping.ends import begin_encoder, map_embedding, require_head
from ..mapping.mapper import Mapper
from ..mapping.rope import map_rope, read_rope

# The published configs also have the keys of their own code, which must say what transformers does.
OWN_KEYS = {
    "activation_function": "swiglu", "rotary_emb_fraction": 1.0, "rotary_emb_interleaved": False,
    "scale_attn_weights": True, "prenorm": False, "causal": False, "moe_every_n_layers": 0,
}  # fmt: skip


def map_weights(m: Mapper) -> None:
    config = m.config
    require_head(m, ("Model", "ForMaskedLM"))
    heads = begin_encoder(m, "nomic-bert", config.size("max_position_embeddings"))
    width = heads.width
    inner = config.size("intermediate_size")
    types = config.size("type_vocab_size")
    config.require("hidden_act", "silu", "swish")
    for key, value in OWN_KEYS.items():
        config.require(key, value)
    map_rope(m, rope := read_rope(m, heads.size))
    config.require("rotary_emb_base", rope.base)
    m.key("attention.layer_norm_epsilon", f32(config.number("layer_norm_eps")))
    m.metadata["tokenizer.ggml.token_type_count"] = u32(types)
    map_embedding(m, "embeddings.word_embeddings.weight")
    m.put("token_types.weight", m.take("embeddings.token_type_embeddings.weight", (types, width)), "F32")
    m.copy("token_embd_norm", "emb_ln", (width,), bias=True)
    m.skip(r"cls\..*|pooler\..*", "the masked-language head")
    for block in m.blocks("encoder.layers"):
        block.copy("attn_qkv", "attn.Wqkv", (3 * width, width))
        block.copy("attn_output", "attn.out_proj", (width, width))
        block.copy("attn_output_norm", "norm1", (width,), bias=True)
        block.copy("ffn_up", "mlp.fc11", (inner, width))
        block.copy("ffn_gate", "mlp.fc12", (inner, width))
        block.copy("ffn_down", "mlp.fc2", (width, inner))
        block.copy("layer_output_norm", "norm2", (width,), bias=True)

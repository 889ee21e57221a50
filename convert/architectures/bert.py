"""BERT, as an embedding model or a reranker."""

from ...formats.header import f32, u32
from ...formats.mapped import TOKEN_TYPES, IgnoredSetting
from ..mapping.ends import begin_encoder, map_embedding, map_labels
from ..mapping.feed_forward import TANH_GELU
from ..mapping.mapper import Mapper


def map_weights(m: Mapper) -> None:
    map_encoder(m, first_position=0)
    map_classifier(m, "pooler.dense", "classifier")
    if m.kind == "reranker" and m.config.size("type_vocab_size") > 1:
        description = (
            "llama.cpp gives every token the type of the first text, so the score of a query and a passage "
            "is not the source's."
        )
        m.ignored.append(IgnoredSetting(TOKEN_TYPES, description))


def map_encoder(m: Mapper, first_position: int, epsilon: float | None = None) -> None:
    config = m.config
    positions = config.size("max_position_embeddings", least=first_position + 1)
    width = begin_encoder(m, "bert", positions - first_position).width
    inner = config.size("intermediate_size")
    types = config.size("type_vocab_size", 0, least=0)
    # llama.cpp approximates GELU, which moves an embedding less than rounding to 16 bits does.
    config.require("hidden_act", "gelu", *TANH_GELU)
    config.require("position_embedding_type", "absolute")
    config.require("is_decoder", False)
    config.require("add_cross_attention", False)
    m.key("attention.layer_norm_epsilon", f32(epsilon or config.number("layer_norm_eps")))
    m.metadata["tokenizer.ggml.token_type_count"] = u32(types or 1)

    map_embedding(m, "embeddings.word_embeddings.weight")
    if types:
        m.put("token_types.weight", m.take("embeddings.token_type_embeddings.weight", (types, width)), "F32")
    table = m.take("embeddings.position_embeddings.weight", (positions, width))
    m.put(
        "position_embd.weight",
        table.outputs(range(first_position, positions), f"from {first_position}"),
        "F32",
    )
    m.copy("token_embd_norm", "embeddings.LayerNorm", (width,), bias=True)
    m.skip(r"embeddings\.(position|token_type)_ids")  # Constants, which older transformers saved.
    m.skip(r"cls\..*|lm_head\..*", "the masked-language head")
    for block in m.blocks("encoder.layer"):
        for target, source, shape in (
            ("attn_q", "attention.self.query", (width, width)),
            ("attn_k", "attention.self.key", (width, width)),
            ("attn_v", "attention.self.value", (width, width)),
            ("attn_output", "attention.output.dense", (width, width)),
            ("attn_output_norm", "attention.output.LayerNorm", (width,)),
            ("ffn_up", "intermediate.dense", (inner, width)),
            ("ffn_down", "output.dense", (width, inner)),
            ("layer_output_norm", "output.LayerNorm", (width,)),
        ):
            block.copy(target, source, shape, bias=True)


def map_classifier(m: Mapper, hidden: str, scores: str) -> None:
    width = m.config.size("hidden_size")
    if m.kind == "reranker":
        m.copy("cls", hidden, (width, width), bias=True)
        m.copy("cls.output", scores, (map_labels(m), width), bias=True)
    m.skip(r"pooler\.dense\..*")  # Only BERT's classifier reads it.

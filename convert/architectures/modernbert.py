"""ModernBERT: an encoder with RoPE, a window on both sides in most layers, and no biases."""

from gguf.constants import PoolingType

from ...core.errors import SourceError
from ...formats.header import f32, string, u32
from ..checkpoint.config import refuse_setting
from ..mapping.attention import FULL, SLIDING, map_window
from ..mapping.ends import begin_encoder, map_embedding, map_labels
from ..mapping.feed_forward import TANH_GELU
from ..mapping.mapper import Mapper
from ..mapping.rope import map_rope, read_rope


def map_weights(m: Mapper) -> None:
    config = m.config
    heads = begin_encoder(m, "modern-bert", config.size("max_position_embeddings"))
    width = heads.width
    inner = config.size("intermediate_size")
    for key in ("norm_bias", "attention_bias", "mlp_bias"):
        config.require(key, False)
    # These bear on the masked-language head or on speed, or transformers does not read them.
    config.accept("decoder_bias", "sparse_prediction", "sparse_pred_ignore_index", "deterministic_flash_attn")
    config.accept("position_embedding_type")
    activation = config.require("hidden_activation", "gelu", "silu", "swish", *TANH_GELU)
    m.key("hidden_activation", string(activation), implied=string("gelu"))
    m.key("attention.layer_norm_epsilon", f32(config.number("norm_eps")))
    map_rope(m, read_rope(m, heads.size, ("default",), FULL))
    m.key(
        "rope.freq_base_swa", f32(read_rope(m, heads.size, ("default",), SLIDING).base), implied=f32(10000.0)
    )
    sliding = map_window(m, config.size("local_attention"), period=3, full_at=0)
    # Without a cache, llama.cpp aborts if it has a window, and lacks either kind of layer.
    if all(sliding):
        refuse_setting("layer_types", m.layer_kinds, "llama.cpp needs a layer of full attention", SourceError)
    if not any(sliding):
        m.key("attention.sliding_window", u32(0))

    map_embedding(m, "embeddings.tok_embeddings.weight")
    m.copy("token_embd_norm", "embeddings.norm", (width,))
    m.copy("output_norm", "final_norm", (width,))
    for block in m.blocks():
        if block.index:
            block.copy("attn_norm", "attn_norm", (width,))
        block.copy("attn_qkv", "attn.Wqkv", (3 * width, width))
        block.copy("attn_output", "attn.Wo", (width, width))
        block.copy("ffn_norm", "mlp_norm", (width,))
        block.copy("ffn_up", "mlp.Wi", (2 * inner, width))
        block.copy("ffn_down", "mlp.Wo", (width, inner))
    if m.kind == "reranker":
        _map_classifier(m, width)
    else:
        config.accept("classifier_bias", "classifier_pooling", "classifier_activation")
        m.free_keys |= {"modern-bert.classifier.pooling_type", "modern-bert.classifier.activation"}
        m.skip(r"(head|decoder)\..*", "the masked-language head")


def _map_classifier(m: Mapper, width: int) -> None:
    m.config.require("classifier_bias", False)
    pooling = PoolingType[m.config.require("classifier_pooling", "cls", "mean").upper()]
    activation = m.config.require("classifier_activation", "gelu", "silu", "tanh")
    m.key("classifier.pooling_type", u32(int(pooling)), implied=u32(int(PoolingType.MEAN)))
    m.key("classifier.activation", string(activation), implied=string("gelu"))
    m.copy("cls", "head.dense", (width, width))
    m.copy("cls.norm", "head.norm", (width,))
    m.copy("cls.output", "classifier", (map_labels(m), width), bias=True)

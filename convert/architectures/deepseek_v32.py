"""DeepSeek-V3.2: V3 with an indexer, which chooses the tokens that each one attends to."""

from ...formats.header import u32
from ..mapping.mapper import Mapper
from . import deepseek_v3


def map_weights(m: Mapper, architecture: str = "deepseek32") -> None:
    config = m.config
    blocks = deepseek_v3.map_weights(m, architecture)
    config.per_layer("layer_types", "indexed_attention")
    heads = config.size("index_n_heads")
    size = config.size("index_head_dim")
    width = config.size("hidden_size")
    m.key("attention.indexer.head_count", u32(heads))
    m.key("attention.indexer.key_length", u32(size))
    m.key("attention.indexer.top_k", u32(config.size("index_topk")))
    # A layer without an indexer takes the choice of the one before.
    m.layer_kinds = (
        config.per_layer("indexer_types", "full", "shared")
        if config.get("indexer_types")
        else ["full"] * config.size("num_hidden_layers")
    )
    for block in blocks:
        if m.layer_kinds[block.index : block.index + 1] != ["shared"]:
            block.copy(
                "indexer.attn_q_b", "self_attn.indexer.wq_b", (heads * size, config.size("q_lora_rank"))
            )
            block.copy("indexer.attn_k", "self_attn.indexer.wk", (size, width))
            block.copy("indexer.k_norm", "self_attn.indexer.k_norm", (size,), bias=True)
            block.copy("indexer.proj", "self_attn.indexer.weights_proj", (heads, width))

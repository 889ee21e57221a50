"""DeepSeek-V3.2: V3 with an indexer, which chooses the tokens that each one attends to."""

from ...formats.header import u32
from ..mapping.mapper import Block, Mapper
from . import deepseek_v3


def map_weights(m: Mapper, architecture: str = "deepseek32") -> None:
    config = m.config
    blocks = deepseek_v3.map_weights(m, architecture)
    config.per_layer("layer_types", "indexed_attention")
    m.layer_kinds = map_indexer_sizes(m)
    for block in blocks:
        if m.layer_kinds[block.index : block.index + 1] != ["shared"]:
            map_indexer(block)


def map_indexer_sizes(m: Mapper) -> list[str]:
    """Gives each layer's kind. A "shared" one has no indexer, and takes the choice of the one before."""
    config = m.config
    m.key("attention.indexer.head_count", u32(config.size("index_n_heads")))
    m.key("attention.indexer.key_length", u32(config.size("index_head_dim")))
    m.key("attention.indexer.top_k", u32(config.size("index_topk")))
    if config.get("indexer_types"):
        return config.per_layer("indexer_types", "full", "shared")
    return ["full"] * config.size("num_hidden_layers")


def map_indexer(block: Block) -> None:
    config = block.model.config
    heads, size, width = map(config.size, ("index_n_heads", "index_head_dim", "hidden_size"))
    block.copy("indexer.attn_q_b", "self_attn.indexer.wq_b", (heads * size, config.size("q_lora_rank")))
    block.copy("indexer.attn_k", "self_attn.indexer.wk", (size, width))
    block.copy("indexer.k_norm", "self_attn.indexer.k_norm", (size,), bias=True)
    block.copy("indexer.proj", "self_attn.indexer.weights_proj", (heads, width))

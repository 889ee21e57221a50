"""Qwen4 with experts, and with a table of embeddings for pairs and triples of tokens in one layer."""

from ...formats.header import i32, u32, u64
from ..checkpoint.lazy import Lazy
from ..checkpoint.weights import Weights
from ..mapping.mapper import Block, Mapper
from . import qwen3_5_moe, qwen4

CONFIG_TYPE = "qwen4_moe_text"
# llama.cpp's limits.
LONGEST_NGRAM, MOST_HEADS = 8, 64
HASH = "ple.ple_embedding"


def map_weights(m: Mapper) -> None:
    config = m.config
    blocks = qwen4.blocks_with_attention(m)
    qwen3_5_moe.map_experts_of(m, blocks)
    # The hash's constants follow from the first three, and are saved with the weights.
    config.accept("seed", "ngram_vocab_size_base", "make_ngram_vocab_size_divisible_by", "split_ngram_parts")
    config.accept("ple_embed_dim", "ple_conv_kernel_size", "ngram_size", "heads_per_ngram")
    layers = config.get("ple_layer_ids", [])
    if len(layers) > 1:
        config.refuse("ple_layer_ids", "llama.cpp takes one table of n-grams")
    for number in layers:  # They count from one.
        _map_ngram_layer(blocks[number - 1], _map_hash(blocks[number - 1]))


def _map_hash(block: Block) -> int:
    """Gives the number of heads, each of which looks up one row."""
    m, config = block.model, block.model.config
    length = config.size("ngram_size", least=2)
    heads = (length - 1) * config.size("heads_per_ngram")
    if length > LONGEST_NGRAM or heads > MOST_HEADS:
        config.refuse(
            "ngram_size", f"llama.cpp takes at most {LONGEST_NGRAM}, with {MOST_HEADS} heads in all"
        )
    m.key("ple.layers", i32([block.index]))
    m.key("ple.ngram_size", u32(length))
    m.key("ple.heads_per_ngram", u32(config.size("heads_per_ngram")))
    # transformers ends an n-gram at the first of several such tokens. llama.cpp's converter takes the last.
    ends = config.get("eos_token_id")
    m.key("ple.eos_token_id", u32(ends[0] if isinstance(ends, list) else ends))
    image = config.get("image_token_id")
    m.key("ple.image_token_id", None if image is None else u32(config.size("image_token_id", least=0)))
    for key, name, count in (
        ("layer_multipliers", "layer_multipliers", length),
        ("head_offsets", "ngram_heads_offsets", heads),
        ("head_vocab_sizes", "ngram_heads_vocab_sizes", heads),
    ):
        m.key(f"ple.{key}", u64(block.take_integers(f"{HASH}.{name}", (count,)).whole().view("u8").tolist()))
    return heads


def _map_ngram_layer(block: Block, heads: int) -> None:
    m, config = block.model, block.model.config
    width, size, taps = (
        config.size("hidden_size"),
        config.size("ple_embed_dim"),
        config.size("ple_conv_kernel_size"),
    )
    wide = config.size("hc_count") * width
    m.key("ple.conv_kernel", u32(taps))
    m.key("embedding_length_per_layer_input", u32(size // heads))
    if m.weights:
        m.put("per_layer_token_embd.weight", _table(block, m.weights, size // heads))
    block.copy("ple_key", "ple.key_proj", (wide, size))
    block.copy("ple_value", "ple.value_proj", (width, size))
    for part in ("key", "query", "conv"):
        block.copy(f"ple_norm_{part}", f"ple.norm_{part}", (wide,), plus=1)
    block.put(
        "ple_conv1d.weight", block.take("ple.conv1d.weight", (wide, 1, taps)).reshaped(wide, taps), "F32"
    )


def _table(block: Block, weights: Weights, width: int) -> Lazy:
    """It is saved in shards, whose heights nothing states. In FP8 they share one scale."""
    table = f"{HASH}.ngram_embedding"
    names = [f"{table}.shard_{n}.weight" for n in range(block.model.config.size("split_ngram_parts"))]
    if block.has(f"{table}.weight"):
        names = [f"{table}.weight"]
    scale = weights.unused.pop(f"{block.source}{table}.weight_scale", None)
    if scale:
        weights.stored |= {f"{block.source}{name}_scale": scale for name in names}
    first, *others = (block.take(name, ((block.stored_shape(name) or (1,))[0], width)) for name in names)
    return first.followed_by(*others)

"""Layers that predict a further token. They follow the model's own, and llama.cpp drafts with them."""

from ...formats.header import u32
from ...formats.mapped import PREDICTION_LAYERS
from .mapper import Block, Mapper

MOST_LAYERS = 8


def blocks_with_prediction_layers(m: Mapper) -> list[Block]:
    """DeepSeek and GLM number them on. transformers saves a model without them, and keeps their setting."""
    declared = min(m.config.size("num_nextn_predict_layers", 0, least=0), MOST_LAYERS)
    blocks = m.blocks(spare=declared)
    for number in range(len(blocks), len(blocks) + declared):
        block = Block(m, f"layers.{number}.", f"blk.{number}.", number, predicts=True)
        if not m.with_prediction_layers:
            m.skip(rf"layers\.{number}\..*")
            continue
        if not (block.has("eh_proj.weight") and block.has("input_layernorm.weight")):
            m.skip(rf"layers\.{number}\..*", f"an incomplete layer {number}, for predicting a further token")
            continue
        _map_joint(block, block, ("eh_proj", "enorm", "hnorm", "shared_head.norm"), plus=0)
        # Copies of the model's own, which transformers does not read either.
        m.skip(rf"layers\.{number}\.(embed_tokens|shared_head\.head)\..*")
        blocks.append(block)
    return blocks


def qwen_prediction_layers(m: Mapper) -> list[Block]:
    block = qwen_prediction_block(m, "fc.weight", "input_layernorm.weight")
    if not block:
        return []
    names = ("fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
    _map_joint(block, Block(m, "mtp.", block.target, predicts=True), names, plus=1)
    return [block]


def qwen_prediction_block(m: Mapper, of_joint: str, of_layer: str) -> Block | None:
    """If the weights have these two tensors of it. llama.cpp takes one such layer."""
    is_whole = m.has(f"mtp.{of_joint}") and m.has(f"mtp.layers.0.{of_layer}")
    if not (is_whole and m.with_prediction_layers) or m.has(f"mtp.layers.1.{of_layer}"):
        m.skip(r"mtp\..*", "the layers that predict further tokens")
        return None
    number = m.config.size("num_hidden_layers")
    return Block(m, "mtp.layers.0.", f"blk.{number}.", number, predicts=True)


def count_prediction_layer(block: Block) -> None:
    m = block.model
    m.key("block_count", u32(block.index + 1))
    m.key(PREDICTION_LAYERS, u32(block.index + 1 - m.config.size("num_hidden_layers")))


def _map_joint(block: Block, holder: Block, names: tuple[str, str, str, str], plus: float) -> None:
    """What joins the next token's embedding with the model's last state, and the norm after the layer."""
    m, (projection, *norms) = block.model, names
    width = m.config.size("hidden_size")
    holder.copy("nextn.eh_proj", projection, (width, 2 * width))
    for target, source in zip(("enorm", "hnorm", "shared_head_norm"), norms, strict=True):
        holder.copy(f"nextn.{target}", source, (width,), plus=plus)
    count_prediction_layer(block)

"""Qwen2-VL and Qwen2.5-VL: patches of two frames, RoPE in two directions, and a merger of 2 by 2 patches."""

from ...formats.header import u32
from ..mapping.feed_forward import map_gated
from ..mapping.vision import Tower

MODEL_TYPES = ("qwen2_vl", "qwen2_5_vl")
EPSILON = 1e-6
# libmtmd warms up at this size, and takes any other.
IMAGE_SIZE = 560


def map_tower(tower: Tower) -> None:
    m, config, gated = tower.m, tower.config, tower.m.config.type == "qwen2_5_vl"
    width = config.size("hidden_size" if gated else "embed_dim")
    depth = config.size("depth")
    inner = config.size("intermediate_size") if gated else int(width * config.number("mlp_ratio"))
    kind = "qwen2.5vl_merger" if gated else "qwen2vl_merger"
    tower.begin(
        kind,
        width=width,
        inner=inner,
        depth=depth,
        heads=config.size("num_heads"),
        image_size=IMAGE_SIZE,
        epsilon=EPSILON,
    )
    tower.map_activation("hidden_act")
    if gated:
        _map_windows(tower, depth)
    map_patches(tower, width)
    for block in tower.blocks("visual.blocks", depth):
        block.copy("ln1", "norm1", (width,), bias=not gated)
        block.copy("ln2", "norm2", (width,), bias=not gated)
        for part, joined in block.module("attn.qkv", (3 * width, width), bias=True):
            for number, letter in enumerate("qkv"):
                block.put(
                    f"attn_{letter}.{part}",
                    joined.outputs(range(number * width, (number + 1) * width), letter),
                )
        block.copy("attn_out", "attn.proj", (width, width), bias=True)
        if gated:
            map_gated(block, width, inner, bias=True)
        else:
            block.copy("ffn_up", "mlp.fc1", (inner, width), bias=True)
            block.copy("ffn_down", "mlp.fc2", (width, inner), bias=True)
    m.copy("v.post_ln", "visual.merger.ln_q", (width,), bias=not gated)
    m.copy("mm.0", "visual.merger.mlp.0", (4 * width, 4 * width), bias=True)
    m.copy("mm.2", "visual.merger.mlp.2", (tower.text_width, 4 * width), bias=True)


def _map_windows(tower: Tower, depth: int) -> None:
    config = tower.config
    config.require("window_size", 112)
    whole = config.get("fullatt_block_indexes", [])
    period = depth // max(1, len(whole))
    config.require("fullatt_block_indexes", list(range(period - 1, depth, period)))
    tower.m.key("vision.n_wa_pattern", u32(period))


def map_patches(tower: Tower, width: int) -> None:
    """ggml has no convolution over time, so each of the two frames gets its own."""
    tower.config.require("spatial_merge_size", 2)
    size = tower.patch
    kernels = tower.m.take("visual.patch_embed.proj.weight", (width, 3, 2, size, size)).reshaped(
        width, 3, 2 * size, size
    )
    for frame, name in enumerate(("v.patch_embd.weight", "v.patch_embd.weight.1")):
        tower.m.put(name, kernels.outputs(range(frame * size, (frame + 1) * size), f"frame {frame}"))

"""Qwen3-VL to Qwen4: a table of positions, and features from inner layers beside those of the last."""

import math

from ...formats.header import flag, u32
from ..mapping.mapper import Block
from ..mapping.vision import Tower
from . import qwen_vl

MODEL_TYPES = ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_moe", "qwen4_exp")


def map_tower(tower: Tower) -> None:
    m, config = tower.m, tower.config
    width = config.size("hidden_size")
    inner = config.size("intermediate_size")
    depth = config.size("depth")
    positions = config.size("num_position_embeddings")
    deep = config.get("deepstack_visual_indexes", [])
    tower.begin(
        "qwen3vl_merger",
        width=width,
        inner=inner,
        depth=depth,
        heads=config.size("num_heads"),
        image_size=math.isqrt(positions) * tower.patch,
        epsilon=qwen_vl.EPSILON,
    )
    tower.map_activation("hidden_act")
    m.key("vision.spatial_merge_size", u32(2))
    m.key("vision.is_deepstack_layers", flag([layer in deep for layer in range(depth)]))
    qwen_vl.map_patches(tower, width)
    m.put("v.patch_embd.bias", m.take("visual.patch_embed.proj.bias", (width,)))
    m.put("v.position_embd.weight", m.take("visual.pos_embed.weight", (positions, width)), "F32")
    for block in tower.blocks("visual.blocks", depth):
        block.copy("ln1", "norm1", (width,), bias=True)
        block.copy("ln2", "norm2", (width,), bias=True)
        block.copy("attn_qkv", "attn.qkv", (3 * width, width), bias=True)
        block.copy("attn_out", "attn.proj", (width, width), bias=True)
        block.copy("ffn_up", "mlp.linear_fc1", (inner, width), bias=True)
        block.copy("ffn_down", "mlp.linear_fc2", (width, inner), bias=True)
    merged = 4 * width
    for number, layer in enumerate(deep):
        merger = Block(m, f"visual.deepstack_merger_list.{number}.", f"v.deepstack.{layer}.")
        merger.copy("norm", "norm", (merged,), bias=True)
        merger.copy("fc1", "linear_fc1", (merged, merged), bias=True)
        merger.copy("fc2", "linear_fc2", (tower.text_width, merged), bias=True)
    m.copy("v.post_ln", "visual.merger.norm", (width,), bias=True)
    m.copy("mm.0", "visual.merger.linear_fc1", (merged, merged), bias=True)
    m.copy("mm.2", "visual.merger.linear_fc2", (tower.text_width, merged), bias=True)

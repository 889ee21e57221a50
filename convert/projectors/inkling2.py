"""Inkling 2: a ViT with a class token, a table of positions and RoPE, whose patches are merged at the end."""

from dataclasses import replace

import numpy as np

from ...formats.header import u32
from ..checkpoint.weights import renames
from ..mapping.vision import Tower

MODEL_TYPES = ("inkling2", "inkling2_loop")
# The defaults of its image processor, which transformers loads only with torchvision.
USUAL_IMAGES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
RENAMES = renames({
    r"^visual(\.backbone)?": "vision_tower", "position_embedding$": "position_embedding.weight",
    "ln_pre": "pre_layernorm", "proj_in": "merger.linear_1", "proj_out": "merger.linear_2",
    "ln_1": "layernorm_before", "ln_2": "layernorm_after", "c_fc": "fc1", "c_proj": "fc2",
    r"ls_(\d)\.gamma": r"lambda_\1",
})  # fmt: skip


def map_tower(tower: Tower) -> None:
    tower = replace(tower, images={**USUAL_IMAGES, **tower.images})
    m, config = tower.m, tower.config
    keys = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    width, inner, depth, heads = map(config.size, keys)
    grid, merge = config.size("posemb_grid_size"), config.size("spatial_merge_size")
    sizes = {"width": width, "inner": inner, "depth": depth, "heads": heads}
    tower.begin("inkling2v", **sizes, image_size=grid * tower.patch, epsilon=config.number("layer_norm_eps"))
    config.require("hidden_act", "gelu")
    m.key("vision.spatial_merge_size", u32(merge))
    _map_embeddings(tower, width, grid)
    m.copy("v.pre_ln", "vision_tower.pre_layernorm", (width,), bias=True)
    for block in tower.blocks("vision_tower.layers", depth):
        for number, side in ((1, "before"), (2, "after")):
            block.copy(f"ln{number}", f"layernorm_{side}", (width,), bias=True)
            block.put(f"ls{number}.weight", block.take(f"lambda_{number}", (width,)))
        for name in ("q", "k", "v", "out"):
            block.copy(f"attn_{name}", f"self_attn.{name}_proj", (width, width), bias=True)
        block.copy("ffn_up", "mlp.fc1", (inner, width), bias=True)
        block.copy("ffn_down", "mlp.fc2", (width, inner), bias=True)
    hidden, bias = config.size("projection_hidden_dim"), config.get("projector_bias")
    m.copy("mm.1", "vision_tower.merger.linear_1", (hidden, merge**2 * width), bias)
    m.copy("mm.2", "vision_tower.merger.linear_2", (tower.text_width, hidden), bias)


def _map_embeddings(tower: Tower, width: int, grid: int) -> None:
    m, size, source = tower.m, tower.patch, "vision_tower.embeddings"
    by_pixel = m.take(f"{source}.patch_embedding.weight", (width, 3 * size**2))
    by_colour = by_pixel.columns(np.arange(3 * size**2).reshape(-1, 3).T.ravel(), "colours first")
    m.put("v.patch_embd.weight", by_colour.reshaped(width, 3, size, size))
    m.put("v.position_embd.weight", m.take(f"{source}.position_embedding.weight", (grid**2, width)), "F32")
    m.put("v.class_embd", m.take(f"{source}.class_embedding", (width,)))
    m.put("v.class_position_embd.weight", m.take(f"{source}.cls_position_embedding", (width,)))

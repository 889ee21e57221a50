"""Gemma 3: SigLIP at one size, pooled to a fixed number of tokens."""

import math

from ...formats.header import u32
from ..mapping.mapper import Block
from ..mapping.vision import Tower

MODEL_TYPES = ("gemma3",)


def map_tower(tower: Tower) -> None:
    m, config = tower.m, tower.config
    width, inner, depth = map(config.size, ("hidden_size", "intermediate_size", "num_hidden_layers"))
    size = config.size("image_size")
    patch = tower.patch
    tower.begin(
        "gemma3",
        width=width,
        inner=inner,
        depth=depth,
        heads=config.size("num_attention_heads"),
        image_size=size,
        epsilon=config.number("layer_norm_eps"),
    )
    tower.map_activation("hidden_act")
    m.key(
        "vision.projector.scale_factor",
        u32(size // patch // math.isqrt(m.config.size("mm_tokens_per_image"))),
    )
    # transformers 5 saves the tower with one level less.
    source = "vision_tower." if m.has("vision_tower.post_layernorm.weight") else "vision_tower.vision_model."
    siglip = Block(m, source, "v.")
    siglip.copy("patch_embd", "embeddings.patch_embedding", (width, 3, patch, patch), bias=True)
    siglip.put(
        "position_embd.weight",
        siglip.take("embeddings.position_embedding.weight", ((size // patch) ** 2, width)),
        "F32",
    )
    siglip.copy("post_ln", "post_layernorm", (width,), bias=True)
    m.skip(rf"{source}head\..*")
    for block in tower.blocks(f"{source}encoder.layers", depth):
        block.copy("ln1", "layer_norm1", (width,), bias=True)
        block.copy("ln2", "layer_norm2", (width,), bias=True)
        for name in ("q", "k", "v", "out"):
            block.copy(f"attn_{name}", f"self_attn.{name}_proj", (width, width), bias=True)
        block.copy("ffn_up", "mlp.fc1", (inner, width), bias=True)
        block.copy("ffn_down", "mlp.fc2", (width, inner), bias=True)
    m.copy("mm.soft_emb_norm", "multi_modal_projector.mm_soft_emb_norm", (width,), plus=1)
    projection = m.take("multi_modal_projector.mm_input_projection_weight", (width, tower.text_width))
    m.put("mm.input_projection.weight", projection, "F32")  # libmtmd transposes it, which no block survives.

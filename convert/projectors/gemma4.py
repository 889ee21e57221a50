"""Gemma 4: Gemma's own layers over any number of patches. A matrix may clip its inputs and outputs."""

import numpy as np

from ...formats.header import u32
from ..mapping.vision import Tower

MODEL_TYPES = ("gemma4",)
CLIPS = ("input_min", "input_max", "output_min", "output_max")
NORMS = {
    "ln1": "input",
    "attn_post_norm": "post_attention",
    "ln2": "pre_feedforward",
    "ffn_post_norm": "post_feedforward",
}
IMAGE_SIZE = 224


def map_tower(tower: Tower) -> None:
    m, config = tower.m, tower.config
    width, inner, depth = map(config.size, ("hidden_size", "intermediate_size", "num_hidden_layers"))
    heads = config.size("num_attention_heads")
    patch = tower.patch
    config.require("num_key_value_heads", heads)
    config.require("head_dim", width // heads)
    tower.begin(
        "gemma4v",
        width=width,
        inner=inner,
        depth=depth,
        heads=heads,
        image_size=IMAGE_SIZE,
        epsilon=config.number("rms_norm_eps"),
    )
    tower.map_activation("hidden_activation")
    m.key("vision.projector.scale_factor", u32(config.size("pooling_kernel_size")))
    # The source lists a patch pixel by pixel, and a convolution colour by colour.
    kernels = m.take("vision_tower.patch_embedder.input_proj.weight", (width, 3 * patch * patch))
    by_colour = kernels.columns(np.arange(3 * patch * patch).reshape(-1, 3).T.ravel(), "by colour")
    m.put("v.patch_embd.weight", by_colour.reshaped(width, 3, patch, patch))
    table = (2, config.size("position_embedding_size"), width)
    m.put("v.position_embd.weight", m.take("vision_tower.patch_embedder.position_embedding_table", table))
    for name in ("std_bias", "std_scale") if config.get("standardize") else ():
        m.put(f"v.{name}", m.take(f"vision_tower.{name}", (width,)))
    matrices = {f"attn_{letter}": (f"self_attn.{letter}_proj", (width, width)) for letter in "qkv"}
    matrices |= {
        "attn_out": ("self_attn.o_proj", (width, width)),
        "ffn_down": ("mlp.down_proj", (width, inner)),
    }
    matrices |= {f"ffn_{name}": (f"mlp.{name}_proj", (inner, width)) for name in ("gate", "up")}
    for block in tower.blocks("vision_tower.encoder.layers", depth):
        for target, source in NORMS.items():
            block.copy(target, f"{source}_layernorm", (width,))
        for letter in "qk":
            block.copy(f"attn_{letter}_norm", f"self_attn.{letter}_norm", (width // heads,))
        for target, (source, shape) in matrices.items():
            block.copy(target, f"{source}.linear", shape)
            for bound in CLIPS if config.get("use_clipped_linears") else ():
                block.put(f"{target}.{bound}", block.take(f"{source}.{bound}", (1,)))
    m.copy("mm.input_projection", "embed_vision.embedding_projection", (tower.text_width, width))

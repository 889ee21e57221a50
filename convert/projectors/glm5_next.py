"""GLM-5-Next: Qwen2-VL's patches, normed heads, a clamped SwiGLU, and a convolution that merges."""

from ...formats.header import f32, u32
from ..mapping.feed_forward import map_gated
from ..mapping.vision import Tower
from . import qwen_vl

MODEL_TYPES = ("glm5_next",)


def map_tower(tower: Tower) -> None:
    m, config, text_width = tower.m, tower.config, tower.text_width
    width, inner, depth, heads = map(config.size, ("hidden_size", "intermediate_size", "depth", "num_heads"))
    sizes = {"width": width, "inner": inner, "depth": depth, "heads": heads}
    tower.begin("glm5v", **sizes, image_size=config.size("image_size"), epsilon=config.number("rms_norm_eps"))
    config.require("hidden_act", "silu")
    tower.map_activation("hidden_act")
    m.key("vision.spatial_merge_size", u32(2))
    m.key("vision.swiglu_clamp", f32(config.number("swiglu_limit")))
    token_pixels = (2 * tower.patch) ** 2
    tower.map_pixel_range(
        *(tower.images.get(f"{end}_image_tokens", 0) * token_pixels for end in ("min", "max"))
    )
    qwen_vl.map_patches(tower, width)
    m.put("v.patch_embd.bias", m.take("visual.patch_embed.proj.bias", (width,)))
    bias = config.get("attention_bias")
    for block in tower.blocks("visual.blocks", depth):
        block.copy("ln1", "norm1", (width,))
        block.copy("ln2", "norm2", (width,))
        block.copy("attn_qkv", "attn.qkv", (3 * width, width), bias)
        block.copy("attn_q_norm", "attn.q_norm", (width // heads,))
        block.copy("attn_k_norm", "attn.k_norm", (width // heads,))
        block.copy("attn_out", "attn.proj", (width, width), bias)
        map_gated(block, width, inner, bias=bias)
    m.copy("v.post_ln", "visual.post_layernorm", (width,))
    m.copy("mm.patch_merger", "visual.downsample", (text_width, width, 2, 2), bias=True)
    m.copy("mm.model.fc", "visual.merger.proj", (text_width, text_width))
    m.copy("mm.post_norm", "visual.merger.post_projection_norm", (text_width,), bias=True)
    merged = config.size("projection_intermediate_size")
    for name, shape in (
        ("gate", (merged, text_width)),
        ("up", (merged, text_width)),
        ("down", (text_width, merged)),
    ):
        m.copy(f"mm.{name}", f"visual.merger.{name}_proj", shape)

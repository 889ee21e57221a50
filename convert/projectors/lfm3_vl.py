"""LFM3-VL: LFM's gated convolutions in two directions, with attention in some layers."""

from ...core.errors import SourceError
from ...formats.header import flag, string, u32
from ..checkpoint.weights import renames
from ..mapping.mapper import Block
from ..mapping.vision import Tower

MODEL_TYPES = ("lfm3_vl",)
RENAMES = renames({"patchifier": "patch_embed", r"([qk])_layernorm": r"\1_norm"})
# libmtmd warms up at this size, and takes any other.
IMAGE_SIZE = 512
# By Pillow's numbers.
RESAMPLING = {2: "bilinear", 3: "bicubic"}


def map_tower(tower: Tower) -> None:
    m, config = tower.m, tower.config
    keys = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    width, inner, depth, heads = map(config.size, keys)
    sizes = {"width": width, "inner": inner, "depth": depth, "heads": heads}
    tower.begin("lfm3vl", **sizes, image_size=IMAGE_SIZE, epsilon=config.number("norm_eps"))
    m.key("use_silu", flag(True))
    m.key("vision.attention.head_count_kv", u32(config.size("num_key_value_heads")))
    _map_images(tower)
    _map_patches(tower, width)
    m.copy("v.embedding_norm", "vision_tower.embedding_norm", (width,))
    kinds = config.per_layer("layer_types", "conv", "full_attention")
    for block in tower.blocks("vision_tower.layers", depth):
        block.copy("ln1", "operator_norm", (width,))
        block.copy("ln2", "ffn_norm", (width,))
        if kinds[block.index] == "conv":
            block.copy("conv2d_in_proj", "conv.in_proj", (3 * width, width))
            block.copy("conv2d_spatial", "conv.spatial_conv", (width, 1, 3, 3))
            block.copy("conv2d_out_proj", "conv.out_proj", (width, width))
        else:
            _map_attention(block, width, width // heads, config.size("num_key_value_heads"))
        block.copy("ffn_gate", "feed_forward.w1", (inner, width))
        block.copy("ffn_up", "feed_forward.w3", (inner, width))
        block.copy("ffn_down", "feed_forward.w2", (width, inner))
    m.config.require("projector_hidden_act", "gelu")
    hidden = m.config.size("projector_hidden_size")
    m.copy("mm.input_norm", "multi_modal_projector.layer_norm", (width,), bias=True)
    m.copy("mm.0", "multi_modal_projector.linear_1", (hidden, 4 * width), bias=True)
    m.copy("mm.2", "multi_modal_projector.linear_2", (tower.text_width, hidden), bias=True)


def _map_images(tower: Tower) -> None:
    resampling, size = tower.images.get("resample"), tower.images.get("size") or {}
    if resampling not in RESAMPLING:
        raise SourceError(
            f"The source's image processor has resample {resampling}.", "libmtmd knows 2 and 3."
        )
    tower.m.key("vision.spatial_merge_size", u32(tower.m.config.require("downsample_factor", 2)))
    tower.m.key("vision.image_resize_algo", string(RESAMPLING[resampling]))
    tower.map_pixel_range(size.get("shortest_edge"), size.get("longest_edge"))


def _map_patches(tower: Tower, width: int) -> None:
    """One matrix takes a patch's colours, frames and pixels. ggml has a convolution for each frame."""
    frames, size = tower.config.require("temporal_patch_size", 2, 1), tower.patch
    joint = tower.m.take("vision_tower.patch_embed.weight", (width, 3 * frames * size**2))
    kernels = joint.reshaped(width, 3, frames * size, size)
    for frame, name in enumerate(("v.patch_embd.weight", "v.patch_embd.weight.1")[:frames]):
        tower.m.put(name, kernels.outputs(range(frame * size, (frame + 1) * size), f"frame {frame}"))


def _map_attention(block: Block, width: int, size: int, kv_heads: int) -> None:
    for name, outputs in (("q", width), ("k", kv_heads * size), ("v", kv_heads * size), ("out", width)):
        block.copy(f"attn_{name}", f"self_attn.{name}_proj", (outputs, width))
    block.copy("attn_q_norm", "self_attn.q_norm", (size,))
    block.copy("attn_k_norm", "self_attn.k_norm", (size,))

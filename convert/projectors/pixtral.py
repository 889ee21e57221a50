"""Mistral 3's Pixtral: a Llama-like tower at any size, with a text token after each row of patches."""

from ...core.documents import read_json
from ...core.errors import SourceError
from ...core.source import SourceFiles
from ...formats.header import u32
from ..checkpoint.select import COMPLETE_COPY
from ..mapping.attention import paired_order
from ..mapping.feed_forward import map_gated
from ..mapping.mapper import Block
from ..mapping.vision import Tower

MODEL_TYPES = ("mistral3",)
EPSILON = 1e-5
ROW_END = "[IMG_BREAK]"


def map_tower(tower: Tower) -> None:
    m, config, text_width = tower.m, tower.config, tower.text_width
    width, inner, depth = map(config.size, ("hidden_size", "intermediate_size", "num_hidden_layers"))
    heads = config.size("num_attention_heads")
    merge = m.config.size("spatial_merge_size")
    m.config.require("vision_feature_layer", -1)
    tower.begin(
        "pixtral",
        width=width,
        inner=inner,
        depth=depth,
        heads=heads,
        image_size=config.size("image_size"),
        epsilon=EPSILON,
    )
    tower.map_activation("hidden_act")
    m.key("vision.spatial_merge_size", u32(merge))
    m.copy("v.patch_embd", "vision_tower.patch_conv", (width, 3, tower.patch, tower.patch))
    m.copy("v.pre_ln", "vision_tower.ln_pre", (width,))
    for block in tower.blocks("vision_tower.transformer.layers", depth):
        block.copy("ln1", "attention_norm", (width,))
        block.copy("ln2", "ffn_norm", (width,))
        for letter in "qk":
            matrix = block.take(f"attention.{letter}_proj.weight", (width, width))
            block.put(
                f"attn_{letter}.weight",
                matrix.outputs(paired_order(heads, width // heads), "paired for RoPE"),
            )
        block.copy("attn_v", "attention.v_proj", (width, width))
        block.copy("attn_out", "attention.o_proj", (width, width))
        map_gated(block, width, inner, "feed_forward")
    projector = Block(m, "multi_modal_projector.", "mm.")
    bias = bool(m.config.get("multimodal_projector_bias"))
    projector.copy("input_norm", "norm", (width,))
    projector.copy("patch_merger", "patch_merger.merging_layer", (width, merge * merge * width))
    projector.copy("1", "linear_1", (text_width, width), bias)
    projector.copy("2", "linear_2", (text_width, text_width), bias)
    embedding = m.take("embed_tokens.weight", (m.config.part("text_config").size("vocab_size"), text_width))
    m.put("v.token_embd.img_break", embedding.outputs([_row_end(m.files)], ROW_END).reshaped(text_width))


def _row_end(files: SourceFiles) -> int:
    for token in read_json(files, "tokenizer.json").get("added_tokens") or ():
        if isinstance(token, dict) and token.get("content") == ROW_END:
            return int(token["id"])
    raise SourceError(f"tokenizer.json has no token {ROW_END}.", COMPLETE_COPY)

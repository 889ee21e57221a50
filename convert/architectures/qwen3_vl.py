"""Qwen3-VL: Qwen3 whose first layers also take features from inside the vision tower."""

from ...core.documents import read_json
from ...formats.header import u32
from ..mapping.mapper import Mapper
from . import qwen3

CONFIG_TYPE = "qwen3_vl_text"
USUAL_DEEPSTACK = (8, 16, 24)


def map_weights(m: Mapper) -> None:
    qwen3.map_weights(m, "qwen3vl")
    map_deepstack(m)


def map_deepstack(m: Mapper) -> None:
    vision = read_json(m.files, "config.json").get("vision_config")
    layers = vision.get("deepstack_visual_indexes", USUAL_DEEPSTACK) if isinstance(vision, dict) else ()
    m.key("n_deepstack_layers", u32(len(layers or ())), implied=u32(0))

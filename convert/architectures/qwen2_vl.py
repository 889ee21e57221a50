"""Qwen2-VL: Qwen2 whose RoPE has sections for time, height and width."""

from ...formats.mapped import IgnoredSetting
from ..mapping.mapper import Mapper
from . import qwen2

CONFIG_TYPE = "qwen2_vl_text"


def map_weights(m: Mapper) -> None:
    qwen2.map_weights(m, "qwen2vl")
    description = "llama.cpp adds no epsilon in the norms of this architecture."
    m.ignored.append(IgnoredSetting("rms_norm_eps", description, {"rms_norm_eps": 0.0}))

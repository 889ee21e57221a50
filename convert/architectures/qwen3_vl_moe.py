"""Qwen3-VL with experts, which are published with their inputs first."""

from ..mapping.mapper import Mapper
from . import qwen3_moe, qwen3_vl

CONFIG_TYPE = "qwen3_vl_moe_text"


def map_weights(m: Mapper) -> None:
    qwen3_moe.map_weights(m, "qwen3vlmoe")
    qwen3_vl.map_deepstack(m)

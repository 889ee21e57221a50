"""Qwen2.5-VL, whose text model is that of Qwen2-VL."""

from .qwen2_vl import map_weights

__all__ = ["map_weights"]
CONFIG_TYPE = "qwen2_5_vl_text"

"""Qwen3.8-Flash-Next, which Qwen4 with experts grew from. The two compute alike."""

from .qwen4_moe import map_weights

__all__ = ["map_weights"]
CONFIG_TYPE = "qwen4_exp_text"

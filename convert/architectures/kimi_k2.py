"""Kimi K2: DeepSeek-V3 under another name."""

from .deepseek_v3 import map_weights

__all__ = ["map_weights"]

CONFIG_TYPE = "deepseek_v3"

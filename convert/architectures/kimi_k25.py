"""Kimi K2.5: a DeepSeek-V3 text model beside a vision tower."""

from .deepseek_v3 import map_weights

__all__ = ["map_weights"]

CONFIG_TYPE = "deepseek_v3"

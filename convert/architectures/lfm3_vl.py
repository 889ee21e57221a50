"""LFM3-VL: LFM3 beside a vision tower."""

from .lfm3 import RENAMES, map_weights

__all__ = ["RENAMES", "map_weights"]
CONFIG_TYPE = "lfm3"

"""EXAONE 4.5: EXAONE 4 beside a vision tower."""

from .exaone4 import map_weights

__all__ = ["map_weights"]
CONFIG_TYPE = "exaone4"

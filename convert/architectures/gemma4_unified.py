"""The Gemma 4 that reads images and sound without towers. Its text model is a plain Gemma 4."""

from .gemma4 import map_weights

__all__ = ["map_weights"]

CONFIG_TYPE = "gemma4_unified_text"

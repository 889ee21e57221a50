"""Qwen3-ASR: Qwen3 beside an audio encoder."""

from .qwen3 import map_weights

__all__ = ["map_weights"]
CONFIG_TYPE = "qwen3"

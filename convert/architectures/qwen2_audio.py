"""Qwen2-Audio: Qwen2 beside Whisper's encoder."""

from .qwen2 import map_weights

__all__ = ["map_weights"]
CONFIG_TYPE = "qwen2"

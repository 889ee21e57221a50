"""Voxtral: Llama's layers beside Whisper's encoder."""

from .llama import map_weights

__all__ = ["map_weights"]
CONFIG_TYPE = "llama"

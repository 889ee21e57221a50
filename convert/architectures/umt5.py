"""UMT5: T5 in which each layer has a position bias of its own."""

from .t5 import map_weights

__all__ = ["map_weights"]

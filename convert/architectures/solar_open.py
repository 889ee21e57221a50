"""Solar Open: GLM-4.5's layers, all with experts."""

from .glm4_moe import map_weights

__all__ = ["map_weights"]

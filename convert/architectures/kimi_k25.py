"""Kimi K2.5: a DeepSeek-V3 text model beside a vision tower."""

from ..checkpoint.weights import renames
from .deepseek_v3 import map_weights

__all__ = ["map_weights"]

CONFIG_TYPE = "deepseek_v3"
# In saving, transformers gives the layers of the text model the name that those of the tower have.
RENAMES = renames({"^blocks": "layers"})

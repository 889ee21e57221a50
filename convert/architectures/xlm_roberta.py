"""XLM-RoBERTa: RoBERTa with another vocabulary."""

from .roberta import map_weights

__all__ = ["map_weights"]

CONFIG_TYPE = "xlm-roberta"

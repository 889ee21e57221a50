"""CamemBERT: RoBERTa with another vocabulary."""

from .roberta import map_weights

__all__ = ["map_weights"]

"""Mistral Small 3.1 and 3.2: a Mistral text model beside a vision tower."""

from .mistral import map_weights

__all__ = ["map_weights"]

CONFIG_TYPE = "mistral"
OTHER_TEXT_TYPES = ("ministral3",)

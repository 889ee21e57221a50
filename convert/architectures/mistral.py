"""Mistral: Llama with a sliding window, which llama.cpp does not apply."""

from ..mapping.attention import ignore_window
from ..mapping.mapper import Mapper
from . import llama


def map_weights(m: Mapper) -> None:
    llama.map_weights(m)
    ignore_window(m)

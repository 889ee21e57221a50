"""Cutting a model's layers into the bands whose loss `--fit` measures."""

import re
from collections.abc import Sequence

from ..formats.mapped import MappedTensor

LAYER = re.compile(r".*\bblk\.\d+(?=\.)")
# The first and the last layers differ most from their neighbours, so so many at each end stand alone.
END_LAYERS = 2
MIDDLE_BANDS = 6


def layer_of(name: str) -> str | None:
    """Such as `blk.3` or `enc.blk.0`."""
    match = LAYER.match(name)
    return match[0] if match else None


def depth_bands(tensors: Sequence[MappedTensor]) -> list[list[MappedTensor]]:
    """The tensors of each band. Their number does not grow with the depth, since each costs a run."""
    layers: dict[str, list[MappedTensor]] = {}
    for tensor in tensors:
        layer = layer_of(tensor.name)
        if layer:
            layers.setdefault(layer, []).append(tensor)
    in_order = sorted(layers, key=_place)
    middle = in_order[END_LAYERS:-END_LAYERS]
    bands: dict[str | int, list[MappedTensor]] = {}
    for layer in in_order:
        band = middle.index(layer) * MIDDLE_BANDS // len(middle) if layer in middle else layer
        bands.setdefault(band, []).extend(layers[layer])
    return list(bands.values())


def _place(layer: str) -> tuple[bool, int]:
    return layer.startswith("dec."), int(layer.rpartition(".")[2])

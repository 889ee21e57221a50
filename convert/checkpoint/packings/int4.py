"""compressed-tensors' int4 and int8: the first in a word's lowest bits, each raised by half its range."""

import math

import numpy as np

from ..grids import (
    Grid,
    checked_groups,
    grid_type,
    numbers,
    on_grid,
    require_fit,
)
from ..lazy import Array, Lazy
from ..packing import Packing, Scheme
from ..scales import SCALE_TYPES, scaled
from ..stored import StoredTensors


def declared_by(scheme: Scheme) -> bool:
    return scheme.number in (("int", 4), ("int", 8)) and scheme.layout == "pack-quantized"


def decode(tensors: StoredTensors, name: str) -> Lazy:
    tensors.unused.pop(f"{name}_shape", None)
    words = tensors.raw(f"{name}_packed", ("I32",))
    scales = tensors.raw(f"{name}_scale", SCALE_TYPES)
    bits = tensors.settings["num_bits"]
    asymmetric = tensors.settings.get("symmetric") is False
    shape, middle = (*words.shape[:-1], words.shape[-1] * 32 // bits), 2 ** (bits - 1)
    zeros = tensors.raw(f"{name}_zero_point", ("I32",)) if asymmetric else None
    order = tensors.raw(f"{name}_g_idx", ("I32", "I64")) if f"{name}_g_idx" in tensors.stored else None

    def centred(start: int, stop: int) -> Array:
        return numbers(words.read(start, stop), bits).astype(np.float32) - np.float32(middle)

    symmetric = scaled(Lazy(shape, words.derivation, centred), scales, tensors.blocks)
    groups = scales.shape[-1]
    if scales.shape[:-1] != shape[:-1] or len(shape) != 2 or shape[1] % groups:
        require_fit(not (zeros or order), name)
        return symmetric
    require_fit(not zeros or zeros.shape == (math.ceil(shape[0] * bits / 32), groups), name)
    require_fit(not order or order.shape == shape[1:], name)

    def grid(start: int, stop: int) -> Grid:
        points = numbers(zeros.whole().T, bits).T[start:stop] if zeros else middle
        by_column = checked_groups(order, groups) if order else None
        return Grid(
            numbers(words.read(start, stop), bits), scales.read(start, stop), points, groups=by_column
        )

    same_as = None if order else grid_type(bits, shape[1], groups, symmetric=not zeros)
    return on_grid(shape, symmetric.derivation, grid, same_as)


PACKING = Packing("int4", "compressed-tensors' packed integers", "_packed", ("I32",), declared_by, decode)

"""compressed-tensors' packed integers: the first in a word's lowest bits, each raised by half its range."""

import math

import numpy as np

from ..grids import Grid, checked_groups, grid_type, groups_in_order, numbers, on_grid, require_fit
from ..lazy import Array, Lazy
from ..packing import Packing, Scheme
from ..scales import SCALE_TYPES, scaled
from ..stored import StoredTensors

NUMBERS = [("int", bits) for bits in range(2, 9)]


def declared_by(scheme: Scheme) -> bool:
    return scheme.number in NUMBERS and scheme.layout == "pack-quantized"


def mark(tensors: StoredTensors, name: str) -> str | None:
    return f"{name}_packed" if tensors.dtype(f"{name}_packed") == "I32" else None


def decode(tensors: StoredTensors, name: str, scheme: Scheme) -> Lazy:
    tensors.unused.pop(f"{name}_shape", None)
    words = tensors.raw(f"{name}_packed", ("I32",))
    scales = tensors.raw(f"{name}_scale", SCALE_TYPES)
    bits = scheme.settings["num_bits"]
    asymmetric = scheme.settings.get("symmetric") is False
    shape, middle = (*words.shape[:-1], words.shape[-1] * 32 // bits), 2 ** (bits - 1)
    zeros = tensors.raw(f"{name}_zero_point", ("I32",)) if asymmetric else None
    order = tensors.raw(f"{name}_g_idx", ("I32", "I64")) if f"{name}_g_idx" in tensors.stored else None

    def centred(start: int, stop: int) -> Array:
        return numbers(words.read(start, stop), bits).astype(np.float32) - np.float32(middle)

    symmetric = scaled(Lazy(shape, words.derivation, centred), scales, scheme.blocks)
    groups = scales.shape[-1]
    if scales.shape[:-1] != shape[:-1] or len(shape) != 2:
        require_fit(not (zeros or order), name)
        return symmetric
    require_fit(not zeros or zeros.shape == (math.ceil(shape[0] * bits / 32), groups), name)
    require_fit(not order or order.shape == shape[1:], name)
    size = scheme.blocks[0][1] if scheme.blocks else None
    in_order = groups_in_order(shape[1], groups, size, name)

    def grid(start: int, stop: int) -> Grid:
        points = numbers(zeros.whole().T, bits).T[start:stop] if zeros else middle
        by_column = checked_groups(order, groups) if order else in_order
        return Grid(numbers(words.read(start, stop), bits), by_column, scales.read(start, stop), points)

    same_as = None if order else grid_type(bits, in_order, symmetric=not zeros)
    return on_grid(shape, symmetric.derivation, grid, same_as)


PACKING = Packing("packed integers", "compressed-tensors' integers", declared_by, mark, decode)

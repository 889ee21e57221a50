"""AWQ's GEMM format: levels and zero points packed along the outputs, the even ones of each eight first."""

import math

import numpy as np

from ..grids import Grid, grid_type, groups_in_order, numbers, on_grid, require_fit
from ..lazy import Array, Lazy
from ..packing import Packing, Scheme, marked_by
from ..scales import SCALE_TYPES
from ..stored import StoredTensors

# For each of eight outputs, its place in their word.
PLACES = [0, 4, 1, 5, 2, 6, 3, 7]


def declared_by(scheme: Scheme) -> bool:
    bits = scheme.settings.get("bits", scheme.settings.get("w_bit"))
    return scheme.method == "awq" and scheme.layout in (None, "gemm") and bits == 4


def decode(tensors: StoredTensors, name: str, scheme: Scheme) -> Lazy:
    module = name.removesuffix(".weight")
    words, zeros = (tensors.raw(f"{module}.{part}", ("I32",)) for part in ("qweight", "qzeros"))
    scales = tensors.raw(f"{module}.scales", SCALE_TYPES)
    require_fit(all(len(part.shape) == 2 and all(part.shape) for part in (words, zeros, scales)), name)
    (groups, height) = scales.shape
    width = words.shape[0]
    by_word = words.transposed()
    require_fit(words.shape[1] * 8 == height and zeros.shape == (groups, height // 8), name)
    size = scheme.settings.get("group_size", scheme.settings.get("q_group_size"))
    by_column = groups_in_order(width, groups, size, name)

    def grid(start: int, stop: int) -> Grid:
        first, skipped = divmod(start, 8)
        levels = _by_output(by_word.read(first, math.ceil(stop / 8)).T)[skipped : skipped + stop - start]
        return Grid(levels, by_column, scales.whole()[:, start:stop].T, _by_output(zeros.whole())[start:stop])

    same_as = grid_type(4, by_column, symmetric=False)
    return on_grid((height, width), f"{words.derivation}, as AWQ", grid, same_as)


def _by_output(words: Array) -> Array:
    in_order = numbers(words, 4).reshape(len(words), -1, 8)[..., PLACES]
    return np.ascontiguousarray(in_order.reshape(len(words), -1).T)


PACKING = Packing("AWQ", "AWQ", declared_by, marked_by("qweight"), decode)

"""Weights as whole-number levels with a scale for each group, and the GGUF types that hold them so."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ...core.errors import SourceError
from ...formats.tensor_types import byte_count
from .lazy import Array, Lazy
from .scales import nibbles
from .stored import UNPACKED

BLOCK = 32


class Grid(NamedTuple):
    """Some rows.

    A weight is `(level - zero) * scale + bias`; all but the levels have a column for each group. `groups`
    gives each column's group.
    """

    levels: Array
    groups: Array
    scales: Array
    zeros: Array | int = 0
    biases: Array | int = 0


def numbers(words: Array, bits: int) -> Array:
    """Each row as a stream of bits, lowest first, cut into numbers."""
    data = np.ascontiguousarray(words).view(np.uint8)
    if bits in (4, 8):
        return nibbles(data) if bits == 4 else data
    whole_numbers = 8 * data.shape[-1] // bits * bits
    stream = np.unpackbits(data, axis=-1, count=whole_numbers, bitorder="little")
    stream = stream.reshape(*data.shape[:-1], -1, bits)
    return np.packbits(stream, axis=-1, bitorder="little")[..., 0]


def groups_in_order(width: int, count: int, declared_size: object, name: str) -> Array:
    """Each column's group. With the size that the config declares, the last group may be short."""
    if isinstance(declared_size, int) and declared_size > 0 and math.ceil(width / declared_size) == count:
        return np.arange(width) // declared_size
    require_fit(width % count == 0, name)
    return np.arange(width) // (width // count)


def grid_type(bits: int, groups: Array, symmetric: bool) -> str | None:
    """The GGUF type with the same levels, if its blocks lie within the groups."""
    if bits != 4 or len(groups) % BLOCK or np.ptp(groups.reshape(-1, BLOCK), axis=1).any():
        return None
    return "Q4_0" if symmetric else "Q4_1"


def require_fit(fits: bool, name: str) -> None:
    if not fits:
        raise SourceError(f"The packed tensors of {name} are in no layout that ggufpress knows.", UNPACKED)


def checked_groups(order: Lazy, count: int) -> Array:
    groups = order.whole()
    require_fit(groups.min() >= 0 and groups.max() < count, order.derivation)
    return groups


def on_grid(
    shape: tuple[int, ...], derivation: str, grid: Callable[[int, int], Grid], same_as: str | None
) -> Lazy:
    """`grid(start, stop)` gives those rows, and `same_as` is their `grid_type`."""

    def read(start: int, stop: int) -> Array:
        rows = grid(start, stop)
        values = rows.levels.astype(np.float32)
        with np.errstate(all="ignore"):  # The writer refuses what is not finite, by name.
            values -= _by_column(rows, rows.zeros)
            values *= _by_column(rows, rows.scales)
            if isinstance(rows.biases, np.ndarray):
                values += _by_column(rows, rows.biases)
        return values

    if not same_as:
        return Lazy(shape, derivation, read)
    packed_shape = (*shape[:-1], byte_count(same_as, shape[-1]))
    packed = Lazy(packed_shape, derivation, lambda start, stop: _repacked(grid(start, stop), same_as))
    return Lazy(shape, derivation, read, packed, same_as)


def paired_halves(levels: Array) -> Array:
    """In a block of ggml's, a byte holds the levels n and n + 16."""
    low, high = np.split(levels.reshape(len(levels), -1, BLOCK), 2, axis=-1)
    pairs: Array = low | high << 4
    return pairs


def _by_column(rows: Grid, by_group: Array | int) -> Array | int:
    if isinstance(by_group, int):
        return by_group
    return by_group.astype(np.float32).take(rows.groups, axis=1)


def _repacked(rows: Grid, tensor_type: str) -> Array:
    scales = rows.scales.astype(np.float32)
    fields = [scales] if tensor_type == "Q4_0" else [scales, rows.biases - scales * rows.zeros]
    heads = np.stack(fields, axis=-1).take(rows.groups[::BLOCK], axis=1).astype(np.float16, order="C")
    return np.concatenate([heads.view(np.uint8), paired_halves(rows.levels)], axis=-1).reshape(
        len(scales), -1
    )

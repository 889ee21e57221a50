"""What the packings share: values of four bits, and scales for blocks of weights."""

import math

import numpy as np

from ...core.errors import SourceError
from .lazy import Array, Lazy
from .stored import UNPACKED

SCALE_TYPES = ("F32", "F16", "BF16", "F8_E8M0")
# The sizes (rows, columns) that the config gives for the weights under one scale.
Blocks = tuple[tuple[int, int], ...]


def scaled(values: Lazy, scales: Lazy, blocks: Blocks) -> Lazy:
    """`values` gives fresh float32 arrays."""
    if len(values.shape) > 1 and 0 not in values.shape:
        height, width = values.shape[-2:]
        for block in blocks:
            if scales.shape == _scale_grid(values.shape, block):
                return _with_scales(values, scales, block)
        for block in ((height, width), (1, width)):  # One scale for a matrix, or one for each row.
            grid = _scale_grid(values.shape, block)
            if [n for n in scales.shape if n != 1] == [n for n in grid if n != 1]:
                return _with_scales(values, scales.reshaped(*grid), block)
    raise SourceError(
        f"The scales {scales.derivation} have the shape {scales.shape}, which fits neither the tensor's "
        f"{values.shape} nor the block size in config.json.",
        UNPACKED,
    )


def _scale_grid(shape: tuple[int, ...], block: tuple[int, int]) -> tuple[int, ...]:
    """The shape of the scales of a tensor. The last block of a row or column may be partial."""
    return (*shape[:-2], math.ceil(shape[-2] / block[0]), math.ceil(shape[-1] / block[1]))


def _with_scales(values: Lazy, scales: Lazy, block: tuple[int, int]) -> Lazy:
    def read(start: int, stop: int) -> Array:
        matrix, row = np.divmod(np.arange(start, stop), values.height)
        scale_rows = matrix * scales.height + row // block[0]
        first = int(scale_rows[0])
        grid = scales.read(first, int(scale_rows[-1]) + 1).astype(np.float32)
        width = values.shape[-1]
        rows = values.read(start, stop)
        with np.errstate(all="ignore"):  # The writer refuses what is not finite, by name.
            rows *= np.repeat(grid, min(block[1], width), axis=1)[scale_rows - first, :width]
        return rows

    return Lazy(values.shape, f"{values.derivation}, scaled in blocks of {block[0]} by {block[1]}", read)


def nibbles(pairs: Array) -> Array:
    # Widened to 16 bits, a byte's high half can move into a byte of its own.
    wide = pairs.astype("<u2")
    spread: Array = (wide | wide << 4) & 0x0F0F
    return spread.view(np.uint8)

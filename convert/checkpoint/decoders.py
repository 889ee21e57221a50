"""Exact decoding of FP8, int4 and MXFP4 weights, a few rows at a time."""

import math

import ml_dtypes
import numpy as np

from .lazy import Array, Lazy

INT4_PER_WORD = 8
INT4_BIAS = 8
MXFP4_BLOCK = 32
MXFP4_VALUES = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
EVERY_BYTE = np.arange(256, dtype=np.uint8)


def fp8_values(stored: Lazy) -> Lazy:
    def read(start: int, stop: int) -> Array:
        rows = stored.read(start, stop)
        # A table is several times faster than ml_dtypes' cast.
        return EVERY_BYTE.view(rows.dtype).astype(np.float32).take(rows.view(np.uint8))

    return Lazy(stored.shape, stored.derivation, read)


def int4_values(words: Lazy) -> Lazy:
    """compressed-tensors puts eight values in a word, the first in the lowest bits, each raised by 8."""

    def read(start: int, stop: int) -> Array:
        return _nibbles(words.read(start, stop).view(np.uint8)).astype(np.float32) - np.float32(INT4_BIAS)

    return Lazy((*words.shape[:-1], words.shape[-1] * INT4_PER_WORD), words.derivation, read)


def scale_grid(shape: tuple[int, ...], block: tuple[int, int]) -> tuple[int, ...]:
    """The shape of the scales of a tensor. The last block of a row or column may be partial."""
    return (*shape[:-2], math.ceil(shape[-2] / block[0]), math.ceil(shape[-1] / block[1]))


def with_scales(values: Lazy, scales: Lazy, block: tuple[int, int]) -> Lazy:
    """`values` gives fresh float32 arrays, and `scales` has the shape of `scale_grid`."""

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


def mxfp4(blocks: Lazy, exponents: Lazy) -> Lazy:
    """`blocks` has 16 bytes for each of `exponents`. Values 2n and 2n + 1 of a block share a byte."""
    *outer, count = exponents.shape

    def codes(start: int, stop: int) -> Array:
        return _nibbles(blocks.read(start * count, stop * count)).reshape(stop - start, count, MXFP4_BLOCK)

    def read(start: int, stop: int) -> Array:
        scales = exponents.read(start, stop).view(ml_dtypes.float8_e8m0fnu).astype(np.float32)
        with np.errstate(all="ignore"):
            values: Array = MXFP4_VALUES.take(codes(start, stop)) * scales[..., None]
        return values.reshape(stop - start, -1)

    def repack(start: int, stop: int) -> Array:
        # ggml's block is the exponent, then bytes that pair value n with value n + 16.
        low, high = np.split(codes(start, stop), 2, axis=-1)
        parts = [exponents.read(start, stop)[..., None], low | high << 4]
        return np.concatenate(parts, axis=-1).reshape(stop - start, -1)

    packed = Lazy((*outer, count * (1 + MXFP4_BLOCK // 2)), blocks.derivation, repack)
    return Lazy((*outer, count * MXFP4_BLOCK), f"{blocks.derivation}, as MXFP4", read, packed)


def _nibbles(pairs: Array) -> Array:
    # Widened to 16 bits, a byte's high half can move into a byte of its own.
    wide = pairs.astype("<u2")
    spread: Array = (wide | wide << 4) & 0x0F0F
    return spread.view(np.uint8)

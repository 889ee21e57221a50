"""Floats of 4 and 8 bits with scales for blocks, as several packings hold them under names of their own."""

from dataclasses import replace

import ml_dtypes
import numpy as np

from ...formats.tensor_types import byte_count
from .grids import BLOCK, paired_halves, require_fit
from .lazy import Array, Lazy
from .scales import nibbles, scaled

FP4_VALUES = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
EVERY_BYTE = np.arange(256, dtype=np.uint8)
NVFP4_BLOCK = 16


def fp8_values(stored: Lazy) -> Lazy:
    def read(start: int, stop: int) -> Array:
        rows = stored.read(start, stop)
        # A table is several times faster than ml_dtypes' cast.
        return EVERY_BYTE.view(rows.dtype).astype(np.float32).take(rows.view(np.uint8))

    return Lazy(stored.shape, stored.derivation, read)


def fp4_values(pairs: Lazy) -> Lazy:
    """The first of two lies in a byte's low half."""
    shape = (*pairs.shape[:-1], 2 * pairs.shape[-1])
    return Lazy(
        shape, pairs.derivation, lambda start, stop: FP4_VALUES.take(nibbles(pairs.read(start, stop)))
    )


def with_exponents(values: Lazy, exponents: Lazy) -> Lazy:
    """The MX formats have a byte for every 32 values: a power of two, raised by 127."""
    scales = exponents.apply("as exponents", lambda biased: np.exp2(biased - 127))
    return scaled(values, scales, ((1, BLOCK),))


def mxfp4(pairs: Lazy, exponents: Lazy) -> Lazy:
    """GGUF has a type with the same values."""

    def repack(start: int, stop: int) -> Array:
        parts = [exponents.read(start, stop)[..., None], paired_halves(nibbles(pairs.read(start, stop)))]
        return np.concatenate(parts, axis=-1).reshape(stop - start, -1)

    values = fp4_values(pairs)
    require_fit(values.shape == (*exponents.shape[:-1], BLOCK * exponents.shape[-1]), values.derivation)
    packed = Lazy((*values.shape[:-1], byte_count("MXFP4", values.shape[-1])), values.derivation, repack)
    return replace(with_exponents(values, exponents), packed=packed, grid_type="MXFP4")

"""MXFP4: blocks of 32 values under one exponent. Values 2n and 2n + 1 of a block share a byte."""

import ml_dtypes
import numpy as np

from ....core.errors import SourceError
from ..grids import BLOCK, paired_halves
from ..lazy import Array, Lazy
from ..packing import Packing, Scheme
from ..scales import nibbles
from ..stored import UNPACKED, StoredTensors

VALUES = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)


def declared_by(scheme: Scheme) -> bool:
    return scheme.method == "mxfp4"


def decode(tensors: StoredTensors, name: str) -> Lazy:
    blocks = tensors.raw(f"{name}_blocks", ("U8",))
    exponents = tensors.raw(f"{name}_scales", ("U8",))
    if blocks.shape != (*exponents.shape, BLOCK // 2):
        raise SourceError(f"{exponents.derivation} does not fit the shape of its blocks.", UNPACKED)
    *outer, count = exponents.shape

    def codes(start: int, stop: int) -> Array:
        return nibbles(blocks.read(start * count, stop * count)).reshape(stop - start, count, BLOCK)

    def read(start: int, stop: int) -> Array:
        scales = exponents.read(start, stop).view(ml_dtypes.float8_e8m0fnu).astype(np.float32)
        with np.errstate(all="ignore"):
            values: Array = VALUES.take(codes(start, stop)) * scales[..., None]
        return values.reshape(stop - start, -1)

    def repack(start: int, stop: int) -> Array:
        parts = [exponents.read(start, stop)[..., None], paired_halves(codes(start, stop))]
        return np.concatenate(parts, axis=-1).reshape(stop - start, -1)

    packed = Lazy((*outer, count * (1 + BLOCK // 2)), blocks.derivation, repack)
    return Lazy((*outer, count * BLOCK), f"{blocks.derivation}, as MXFP4", read, packed)


PACKING = Packing("MXFP4", "MXFP4", "_blocks", (), declared_by, decode)

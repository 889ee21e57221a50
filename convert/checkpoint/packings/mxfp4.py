"""MXFP4: blocks of 32 values under one exponent. Values 2n and 2n + 1 of a block share a byte."""

from dataclasses import replace

from ..grids import BLOCK, require_fit
from ..lazy import Lazy
from ..packing import Packing, Scheme
from ..small_floats import mxfp4
from ..stored import StoredTensors


def declared_by(scheme: Scheme) -> bool:
    return scheme.method == "mxfp4"


def mark(tensors: StoredTensors, name: str) -> str | None:
    return f"{name}_blocks" if f"{name}_blocks" in tensors.stored else None


def decode(tensors: StoredTensors, name: str, scheme: Scheme) -> Lazy:
    blocks = tensors.raw(f"{name}_blocks", ("U8",))
    exponents = tensors.raw(f"{name}_scales", ("U8",))
    require_fit(blocks.shape == (*exponents.shape, BLOCK // 2), name)
    *outer, count = exponents.shape
    # The model was trained in this type, so every file keeps it.
    return replace(mxfp4(blocks.reshaped(*outer, count * BLOCK // 2), exponents), grid_type=None)


PACKING = Packing("MXFP4", "MXFP4", declared_by, mark, decode)

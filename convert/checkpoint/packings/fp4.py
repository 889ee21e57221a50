"""Floats of 4 bits, two to a byte: NVFP4 of ModelOpt and of compressed-tensors, and the latter's MXFP4.

NVFP4 has an FP8 scale for every 16 weights, and one more for the tensor. MXFP4 has an exponent for every 32.
"""

import math
from dataclasses import replace

import numpy as np

from ....formats.tensor_types import byte_count
from ..grids import paired_halves, require_fit
from ..lazy import Array, Lazy
from ..packing import Packing, Scheme
from ..scales import nibbles, scaled
from ..stored import StoredTensors
from .mxfp4 import VALUES


def declared_by(scheme: Scheme) -> bool:
    compressed = scheme.layout in ("nvfp4-pack-quantized", "mxfp4-pack-quantized")
    return compressed or (scheme.method, scheme.layout) == ("modelopt", "nvfp4")


def decode(tensors: StoredTensors, name: str) -> Lazy:
    pairs = tensors.raw(f"{name}_packed" if f"{name}_packed" in tensors.stored else name, ("U8",))
    scales = tensors.raw(f"{name}_scale", ("F8_E4M3", "U8"))
    shape = (*pairs.shape[:-1], 2 * pairs.shape[-1])
    values = Lazy(shape, pairs.derivation, lambda start, stop: VALUES.take(nibbles(pairs.read(start, stop))))
    if tensors.stored[f"{name}_scale"].dtype == "U8":
        return _mxfp4(values, pairs, scales)
    # ModelOpt multiplies by the tensor's scale, and compressed-tensors divides.
    divides = f"{name}_global_scale" in tensors.stored
    overall = tensors.raw(f"{name}_global_scale" if divides else f"{name}_scale_2", ("F32",))
    require_fit(math.prod(overall.shape) == 1, name)
    combine = np.divide if divides else np.multiply
    return scaled(
        values,
        scales.apply("with the tensor's", lambda own: combine(own, overall.whole().item())),
        ((1, 16),),
    )


def _mxfp4(values: Lazy, pairs: Lazy, exponents: Lazy) -> Lazy:
    def repack(start: int, stop: int) -> Array:
        parts = [exponents.read(start, stop)[..., None], paired_halves(nibbles(pairs.read(start, stop)))]
        return np.concatenate(parts, axis=-1).reshape(stop - start, -1)

    require_fit(values.shape == (*exponents.shape[:-1], 32 * exponents.shape[-1]), values.derivation)
    decoded = scaled(
        values, exponents.apply("as exponents", lambda biased: np.exp2(biased - 127)), ((1, 32),)
    )
    packed = Lazy((*values.shape[:-1], byte_count("MXFP4", values.shape[-1])), values.derivation, repack)
    return replace(decoded, packed=packed, grid_type="MXFP4")


PACKING = Packing("FP4", "NVFP4", "_scale", ("F8_E4M3", "U8"), declared_by, decode)

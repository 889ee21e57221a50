"""Floats of 4 bits, two to a byte: NVFP4 and MXFP4, as ModelOpt, compressed-tensors and DeepSeek save them.

NVFP4 has an FP8 scale for every 16 weights, and one more for the tensor. MXFP4 has an exponent for every 32.
"""

import math
from dataclasses import replace

import numpy as np

from ..grids import require_fit
from ..lazy import Array, Lazy
from ..packing import Packing, Scheme
from ..scales import scaled
from ..small_floats import NVFP4_BLOCK, fp4_values, mxfp4
from ..stored import StoredTensors

BYTES = ("U8", "I8")
EXPONENTS = ("U8", "F8_E8M0")
LAYOUTS = {
    "compressed-tensors": ("nvfp4-pack-quantized", "mxfp4-pack-quantized"),
    "modelopt": ("nvfp4", "w4a16_nvfp4", "w4a8_nvfp4_fp8"),
    "deepseek": ("fp4",),
    "inkling": ("nvfp4_nearest",),
}


def declared_by(scheme: Scheme) -> bool:
    return scheme.layout in LAYOUTS.get(scheme.method, ())


def mark(tensors: StoredTensors, name: str) -> str | None:
    pairs = f"{name}_packed" if f"{name}_packed" in tensors.stored else name
    has_scales = tensors.dtype(f"{name}_scale") in ("F8_E4M3", *EXPONENTS)
    return pairs if has_scales and tensors.dtype(pairs) in BYTES else None


def decode(tensors: StoredTensors, name: str, scheme: Scheme) -> Lazy:
    pairs = tensors.raw(mark(tensors, name) or name, BYTES, viewed_as="U8")
    if tensors.dtype(f"{name}_scale") in EXPONENTS:
        weight = mxfp4(pairs, tensors.raw(f"{name}_scale", EXPONENTS, viewed_as="U8"))
        # DeepSeek trains its experts in this type, so every file keeps it, as with gpt-oss.
        return replace(weight, grid_type=None) if scheme.method == "deepseek" else weight
    return scaled(fp4_values(pairs), _nvfp4_scales(tensors, name), ((1, NVFP4_BLOCK),))


def _nvfp4_scales(tensors: StoredTensors, name: str) -> Lazy:
    """ModelOpt multiplies by the tensor's scale, compressed-tensors divides, and Inkling does both."""
    own = tensors.raw(f"{name}_scale", ("F8_E4M3",))
    factor, divisor = (
        next((tensors.raw(name + end, ("F32",)) for end in ends if name + end in tensors.stored), None)
        for ends in (("_scale_2", "_amax"), ("_global_scale", "_outer_scale_denominator"))
    )
    matrices = math.prod(own.shape[:-2])
    sizes = {math.prod(part.shape) for part in (factor, divisor) if part}
    require_fit(bool(sizes) and sizes <= {1, matrices}, name)

    def read(start: int, stop: int) -> Array:
        scales, matrix = own.read(start, stop).astype(np.float32), np.arange(start, stop) // own.height
        for part, combine in ((factor, np.multiply), (divisor, np.divide)):
            if part:
                scales = combine(scales, np.resize(part.whole(), matrices)[matrix, None])
        return scales

    return Lazy(own.shape, f"{own.derivation}, with the tensor's", read)


PACKING = Packing("FP4", "NVFP4", declared_by, mark, decode)

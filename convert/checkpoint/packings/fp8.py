"""FP8 weights, with one scale for a matrix, for each row or for each block."""

from ..lazy import Lazy
from ..packing import Packing, Scheme
from ..scales import SCALE_TYPES, scaled
from ..small_floats import fp8_values, with_exponents
from ..stored import StoredTensors

TYPES = ("F8_E4M3", "F8_E5M2")
LAYOUTS = {
    "compressed-tensors": ("float-quantized", "naive-quantized", "mxfp8-quantized"),
    "modelopt": ("fp8", "fp8_per_channel_per_token", "mxfp8"),
    "inkling": ("mxfp8_nearest",),
}


def declared_by(scheme: Scheme) -> bool:
    in_layout = scheme.layout in LAYOUTS.get(scheme.method, ()) and scheme.number in (None, ("float", 8))
    return in_layout or scheme.method in ("fp8", "fbgemm_fp8", "mxfp8")


def mark(tensors: StoredTensors, name: str) -> str | None:
    return name if tensors.dtype(name) in TYPES else None


def decode(tensors: StoredTensors, name: str, scheme: Scheme) -> Lazy:
    values = fp8_values(tensors.raw(name, TYPES))
    scales = f"{name}_scale_inv" if f"{name}_scale_inv" in tensors.stored else f"{name}_scale"
    if tensors.dtype(scales) == "U8":
        return with_exponents(values, tensors.raw(scales, ("U8",)))
    return scaled(values, tensors.raw(scales, SCALE_TYPES), scheme.blocks)


PACKING = Packing("FP8", "FP8", declared_by, mark, decode)

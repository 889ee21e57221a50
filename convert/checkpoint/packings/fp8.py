"""FP8 weights, with one scale for a matrix, for each row or for each block."""

from collections.abc import Container

import numpy as np

from ..lazy import Array, Lazy
from ..packing import Packing, Scheme
from ..scales import SCALE_TYPES, scaled
from ..stored import StoredTensors

TYPES = ("F8_E4M3", "F8_E5M2")
EVERY_BYTE = np.arange(256, dtype=np.uint8)


def declared_by(scheme: Scheme) -> bool:
    compressed = scheme.number == ("float", 8) and scheme.layout in ("float-quantized", "naive-quantized")
    modelopt = (scheme.method, scheme.layout) == ("modelopt", "fp8")
    return compressed or modelopt or scheme.method in ("fp8", "fbgemm_fp8")


def decode(tensors: StoredTensors, name: str) -> Lazy:
    stored = tensors.raw(name, TYPES)

    def read(start: int, stop: int) -> Array:
        rows = stored.read(start, stop)
        # A table is several times faster than ml_dtypes' cast.
        return EVERY_BYTE.view(rows.dtype).astype(np.float32).take(rows.view(np.uint8))

    values = Lazy(stored.shape, stored.derivation, read)
    return scaled(values, tensors.raw(_scales_of(name, tensors.stored), SCALE_TYPES), tensors.blocks)


def _scales_of(name: str, names: Container[str]) -> str:
    return f"{name}_scale_inv" if f"{name}_scale_inv" in names else f"{name}_scale"


PACKING = Packing("FP8", "FP8", "", TYPES, declared_by, decode)

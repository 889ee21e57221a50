"""compressed-tensors' integers that have a byte each, as in W8A8 and W4A8."""

from ..lazy import Array, Lazy
from ..packing import Packing, Scheme
from ..scales import SCALE_TYPES, scaled
from ..stored import StoredTensors


def declared_by(scheme: Scheme) -> bool:
    is_integer = scheme.number is not None and scheme.number[0] == "int"
    return is_integer and scheme.layout in ("int-quantized", "naive-quantized")


def mark(tensors: StoredTensors, name: str) -> str | None:
    return name if tensors.dtype(name) == "I8" and tensors.dtype(f"{name}_scale") in SCALE_TYPES else None


def decode(tensors: StoredTensors, name: str, scheme: Scheme) -> Lazy:
    levels = tensors.raw(name, ("I8",)).apply("as integers", lambda values: values)
    scales = tensors.raw(f"{name}_scale", SCALE_TYPES)
    if f"{name}_zero_point" not in tensors.stored:
        return scaled(levels, scales, scheme.blocks)
    ones = levels.apply("as ones", lambda values: values * 0 + 1)
    zeros = scaled(ones, tensors.raw(f"{name}_zero_point", ("I8",)), scheme.blocks)

    def centred(start: int, stop: int) -> Array:
        values: Array = levels.read(start, stop) - zeros.read(start, stop)
        return values

    return scaled(Lazy(levels.shape, f"{levels.derivation} less their zero", centred), scales, scheme.blocks)


PACKING = Packing("int8", "compressed-tensors' integers", declared_by, mark, decode)

"""MLX: a stream of numbers in each row, with a scale for each group, and a bias in the affine mode."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..grids import Grid, grid_type, groups_in_order, numbers, on_grid, require_fit
from ..lazy import Lazy
from ..packing import Packing, Scheme
from ..scales import SCALE_TYPES, scaled
from ..small_floats import NVFP4_BLOCK, fp4_values, fp8_values, mxfp4, with_exponents
from ..stored import StoredTensors, beside

BITS = (2, 3, 4, 5, 6, 8)


def declared_by(scheme: Scheme) -> bool:
    return scheme.method == "mlx" and scheme.layout in ("affine", "mxfp4", "mxfp8", "nvfp4")


def mark(tensors: StoredTensors, name: str) -> str | None:
    return name if tensors.dtype(name) == "U32" and beside(name, "scales") in tensors.stored else None


def decode(tensors: StoredTensors, name: str, scheme: Scheme) -> Lazy:
    settings = _settings_of(tensors.stored[name].name, scheme.settings)
    if beside(name, "biases") in tensors.stored:
        return _affine(tensors, name, settings.get("bits"))
    mode, scales = settings.get("mode"), beside(name, "scales")
    if mode == "mxfp8":
        values = fp8_values(tensors.raw(name, ("U32",), viewed_as="F8_E4M3"))
        return with_exponents(values, tensors.raw(scales, ("U8",)))
    pairs = tensors.raw(name, ("U32",), viewed_as="U8")
    if mode == "nvfp4":
        return scaled(fp4_values(pairs), tensors.raw(scales, ("U8",), "F8_E4M3"), ((1, NVFP4_BLOCK),))
    require_fit(mode == "mxfp4", name)
    return mxfp4(pairs, tensors.raw(scales, ("U8",)))


def _affine(tensors: StoredTensors, name: str, bits: Any) -> Lazy:
    words = tensors.raw(name, ("U32",))
    scales, biases = (tensors.raw(beside(name, part), SCALE_TYPES) for part in ("scales", "biases"))
    groups = scales.shape[-1]
    require_fit(
        bits in BITS and scales.shape == biases.shape == (*words.shape[:-1], groups) and groups > 0, name
    )
    width = words.shape[-1] * 32 // bits
    by_column = groups_in_order(width, groups, None, name)

    def grid(start: int, stop: int) -> Grid:
        lowest = biases.read(start, stop).astype(np.float32)
        return Grid(
            numbers(words.read(start, stop), bits), by_column, scales.read(start, stop), biases=lowest
        )

    same_as = grid_type(bits, by_column, symmetric=False)
    return on_grid((*words.shape[:-1], width), f"{words.derivation}, as MLX of {bits} bits", grid, same_as)


def _settings_of(name: str, settings: Mapping[str, Any]) -> Mapping[str, Any]:
    """A mixed recipe lists modules with settings of their own."""
    module = name.removesuffix(".weight")
    own = settings.get(module) or settings.get(f"language_model.{module}")
    return own if isinstance(own, dict) else settings


PACKING = Packing("MLX", "MLX", declared_by, mark, decode)

"""MLX's affine mode: a stream of levels in each row, and a scale and a bias for each group."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..grids import Grid, grid_type, numbers, on_grid, require_fit
from ..lazy import Lazy
from ..packing import Packing, Scheme
from ..scales import SCALE_TYPES
from ..stored import StoredTensors

BITS = (2, 3, 4, 5, 6, 8)


def declared_by(scheme: Scheme) -> bool:
    return (scheme.method, scheme.layout) == ("mlx", "affine")


def decode(tensors: StoredTensors, name: str) -> Lazy:
    module = name.removesuffix(".weight")
    words = tensors.raw(name, ("U32",))
    scales, biases = (tensors.raw(f"{module}.{part}", SCALE_TYPES) for part in ("scales", "biases"))
    bits = _bits(tensors.settings, tensors.stored[name].name)
    groups = scales.shape[-1]
    require_fit(
        bits in BITS and scales.shape == biases.shape == (*words.shape[:-1], groups) and groups > 0, name
    )
    width = words.shape[-1] * 32 // bits
    require_fit(width % groups == 0, name)

    def grid(start: int, stop: int) -> Grid:
        lowest = biases.read(start, stop).astype(np.float32)
        return Grid(numbers(words.read(start, stop), bits), scales.read(start, stop), biases=lowest)

    same_as = grid_type(bits, width, groups, symmetric=False)
    return on_grid((*words.shape[:-1], width), f"{words.derivation}, as MLX of {bits} bits", grid, same_as)


def _bits(settings: Mapping[str, Any], name: str) -> Any:
    """A mixed recipe lists modules with bits of their own."""
    module = name.removesuffix(".weight")
    own = settings.get(module) or settings.get(f"language_model.{module}")
    return (own if isinstance(own, dict) else settings).get("bits")


PACKING = Packing("MLX", "MLX", ".biases", (), declared_by, decode, ".weight")

"""bitsandbytes' NF4 and FP4: one run of codes, the first in a byte's high half, with a scale for each block.

With double quantization the scales are coded in the same way, in bytes.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ....core.documents import decode_text, parse_json
from ..config import LARGEST_SIZE
from ..grids import require_fit
from ..lazy import Array, Lazy
from ..packing import Packing, Scheme, marked_by
from ..stored import StoredTensors

STATES = (".quant_state.bitsandbytes__nf4", ".quant_state.bitsandbytes__fp4")
LARGEST_STATE = 4096


def declared_by(scheme: Scheme) -> bool:
    return scheme.method == "bitsandbytes" and not scheme.settings.get("load_in_8bit")


def decode(tensors: StoredTensors, name: str, scheme: Scheme) -> Lazy:
    state = _read_state(tensors, name)
    packed = tensors.stored[name]
    tensors.raw(name, ("U8", "BF16", "F16", "F32"))  # For FSDP the bytes pass as floats.
    pairs = replace(packed, dtype="U8", shape=(packed.size, 1), by_columns=False).lazy(tensors.files)
    (height, width), block = state["shape"], state["blocksize"]
    values = tensors.raw(f"{name}.quant_map", ("F32",))
    scales = _scales(tensors, name, state)
    require_fit(2 * packed.size == height * width and width % 2 == 0 and values.shape == (16,), name)
    require_fit(scales.shape == (math.ceil(height * width / block), 1), name)

    def read(start: int, stop: int) -> Array:
        data = pairs.read(start * width // 2, stop * width // 2)
        decoded = values.whole()[np.concatenate([data >> 4, data & 15], axis=1).reshape(-1)]
        decoded *= _spread(scales, block, start * width, stop * width)
        rows: Array = decoded.reshape(-1, width)
        return rows

    return Lazy((height, width), f"{packed.name}, as bitsandbytes' 4 bits", read)


def _read_state(tensors: StoredTensors, name: str) -> dict[str, Any]:
    key = next((name + ending for ending in STATES if name + ending in tensors.stored), name + STATES[0])
    stored = tensors.raw(key, ("U8",))
    require_fit(name in tensors.stored and math.prod(stored.shape) < LARGEST_STATE, name)
    state = parse_json(decode_text(stored.whole().tobytes(), key), key)
    require_fit(
        isinstance(state, dict) and isinstance(state.get("shape"), list) and len(state["shape"]) == 2, name
    )
    sizes = [*state["shape"], state.get("blocksize"), state.get("nested_blocksize", 1)]
    require_fit(all(type(size) is int and 0 < size <= LARGEST_SIZE for size in sizes), name)
    return dict(state)


def _scales(tensors: StoredTensors, name: str, state: Mapping[str, Any]) -> Lazy:
    """A scale to a row."""

    def column(part: str, dtype: str) -> Lazy:
        tensors.raw(f"{name}.{part}", (dtype,))
        stored = tensors.stored[f"{name}.{part}"]
        return replace(stored, shape=(math.prod(stored.shape), 1)).lazy(tensors.files)

    if "nested_blocksize" not in state:
        return column("absmax", "F32")
    codes = column("absmax", "U8")
    scales = column("nested_absmax", "F32")
    block = state["nested_blocksize"]
    values = column("nested_quant_map", "F32")
    offset = state.get("nested_offset")
    require_fit((values.height, scales.height) == (256, math.ceil(codes.height / block)), name)
    require_fit(isinstance(offset, int | float), name)

    def read(start: int, stop: int) -> Array:
        decoded: Array = values.whole()[codes.read(start, stop)[:, 0], 0] * _spread(
            scales, block, start, stop
        )
        return decoded[:, None] + np.float32(offset)

    return Lazy(codes.shape, codes.derivation, read)


def _spread(scales: Lazy, block: int, start: int, stop: int) -> Array:
    """The scale of each value in this range."""
    first = start // block
    return scales.read(first, math.ceil(stop / block)).take(np.arange(start, stop) // block - first)


PACKING = Packing("bitsandbytes 4-bit", "bitsandbytes", declared_by, marked_by("weight.quant_map"), decode)

"""GPTQ: levels packed along the inputs, zero points along the outputs, and each input's group in `g_idx`."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from ....core.errors import SourceError
from ..grids import (
    Grid,
    checked_groups,
    grid_type,
    groups_in_order,
    numbers,
    on_grid,
    require_fit,
)
from ..lazy import Array, Lazy
from ..packing import Packing, Scheme, marked_by
from ..scales import SCALE_TYPES
from ..stored import StoredTensors

BITS = (2, 3, 4, 8)
# Before version 7, GPTQModel took these from each three words of 3-bit zero points. They are not one in
# each field, so such a file can be read only by adding the same again.
EARLY_3_BIT_OFFSETS = (0x24924924, 0x92492492, 0x49249249)


def declared_by(scheme: Scheme) -> bool:
    settings = scheme.settings
    changes_maths = any(map(settings.get, ("is_marlin_format", "rotation", "adapter")))
    plain = (
        settings.get("bits") in BITS and settings.get("pack_dtype", "int32") == "int32" and not changes_maths
    )
    return scheme.method == "gptq" and scheme.layout in (None, "gptq", "gptq_v2") and plain


def decode(tensors: StoredTensors, name: str, scheme: Scheme) -> Lazy:
    module = name.removesuffix(".weight")
    settings = scheme.settings
    words, zeros = (tensors.raw(f"{module}.{part}", ("I32",)) for part in ("qweight", "qzeros"))
    scales = tensors.raw(f"{module}.scales", SCALE_TYPES)
    order = tensors.raw(f"{module}.g_idx", ("I32", "I64")) if f"{module}.g_idx" in tensors.stored else None
    require_fit(all(len(part.shape) == 2 and all(part.shape) for part in (words, zeros, scales)), name)
    # `dynamic` gives single modules other bits.
    bits = zeros.shape[1] * 32 // scales.shape[1]
    require_fit(bits in BITS and (words.shape[1], zeros.shape[0]) == scales.shape[::-1], name)
    (groups, height) = scales.shape
    width = words.shape[0] * 32 // bits
    by_output = words.transposed()
    require_fit(not order or order.shape == (width,), name)
    symmetric = bool(settings.get("sym")) and not settings.get("dynamic")
    first_format = _is_first_format(settings)
    may_be_shuffled = order and (settings.get("desc_act", True) or settings.get("dynamic"))
    in_order = None if may_be_shuffled else groups_in_order(width, groups, settings.get("group_size"), name)
    same_as = None if in_order is None else grid_type(bits, in_order, symmetric)

    def grid(start: int, stop: int) -> Grid:
        points = _zero_points(zeros.whole(), bits, settings)[:, start:stop].T
        by_column = checked_groups(order, groups) if order else in_order
        assert by_column is not None
        if symmetric and (points != 2 ** (bits - 1)).any():
            raise SourceError(
                f"The config calls {module} symmetric, but its zero points lie off the middle.",
                'Its checkpoint_format is probably the other of "gptq" and "gptq_v2". '
                "Correct that in config.json.",
            )
        require_fit(in_order is None or np.array_equal(by_column, in_order), name)
        levels = numbers(by_output.read(start, stop), bits)
        return Grid(levels, by_column, scales.whole()[:, start:stop].T, points)

    derivation = f"{words.derivation}, as GPTQ {1 if first_format else 2}"
    if first_format and bits == 3 and _is_by_early_gptqmodel(settings):
        derivation += " of GPTQModel before 7"
    return on_grid((height, width), derivation, grid, same_as)


def _is_first_format(settings: Mapping[str, Any]) -> bool:
    return (settings.get("checkpoint_format") or settings.get("format")) != "gptq_v2"


def _is_by_early_gptqmodel(settings: Mapping[str, Any]) -> bool:
    meta = settings.get("meta")
    version = re.search(r"gptqmodel:(\d+)\.", str(meta.get("quantizer"))) if isinstance(meta, dict) else None
    return version is not None and int(version[1]) < 7


def _zero_points(words: Array, bits: int, settings: Mapping[str, Any]) -> Array:
    """The first format stores one less. GPTQModel subtracts that from whole words, so a zero borrows."""
    if not _is_first_format(settings):
        return numbers(words, bits)
    if bits == 3 and _is_by_early_gptqmodel(settings):
        offsets = np.resize(np.array(EARLY_3_BIT_OFFSETS, np.uint32), words.shape[1])
        return numbers(words.view(np.uint32) + offsets, bits)
    if bits == 3:
        points: Array = (numbers(words, bits) + 1) % 8
        return points
    return numbers(words.view(np.uint32) + np.uint32(0xFFFFFFFF // (2**bits - 1)), bits)


PACKING = Packing("GPTQ", "GPTQ", declared_by, marked_by("qweight"), decode)

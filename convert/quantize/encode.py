"""One chunk of a tensor in each type that is wanted, with the refusal of what no file can hold."""

import math
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...core.errors import SourceError
from ...formats.mapped import MappedTensor
from ...runtime import ggml
from ...runtime.ggml import Bytes, Floats

Quantizer = Callable[[str, NDArray[Any], Floats | None], Bytes]

LARGEST_F16 = 65520.0  # The first value that rounds to infinity.
# Beyond this every F16 block scale overflows, and ggml's grid searches may abort the process.
LARGEST_QUANTIZED = 2.0**30
LIMITS = {"F32": math.inf, "BF16": math.inf, "F16": LARGEST_F16}


def encode_chunk(
    tensor: MappedTensor,
    span: tuple[int, int],
    types: Collection[str],
    importance: Floats | None,
    quantizer: Quantizer,
) -> dict[str, Bytes]:
    """The bytes of the rows in `span`, by type. `importance` has a row for each of the tensor's experts."""
    encoded: dict[str, Bytes] = {}
    packed_type = tensor.grid_type or tensor.fixed_type
    if tensor.read_packed and packed_type and packed_type in types:
        packed = encoded[packed_type] = ggml.as_bytes(tensor.read_packed(*span))
        if not ggml.is_finite(packed_type, packed):
            raise _not_finite(tensor, span)
    remaining = [tensor_type for tensor_type in types if tensor_type not in encoded]
    if remaining:
        rows = checked_rows(tensor, span, remaining)
        weights = None if importance is None else importance[span[0] // tensor.rows_per_matrix]
        for tensor_type in remaining:
            if tensor_type == ggml.STORED_TYPES[rows.dtype.name]:
                encoded[tensor_type] = ggml.as_bytes(rows)
                continue
            encoded[tensor_type] = quantizer(tensor_type, rows, weights)
            if not ggml.is_finite(tensor_type, encoded[tensor_type]):
                raise _overflow(tensor, tensor_type, peak_magnitude(rows))
    return encoded


def checked_rows(tensor: MappedTensor, span: tuple[int, int], types: Collection[str]) -> NDArray[Any]:
    """The rows, if they are finite and no type's range is too small for them."""
    rows = tensor.read(*span)
    if not math.isfinite(peak := peak_magnitude(rows)):
        raise _not_finite(tensor, span)
    for tensor_type in types:
        if peak >= LIMITS.get(tensor_type, LARGEST_QUANTIZED):
            raise _overflow(tensor, tensor_type, peak)
    return rows


def require_finite(tensor: MappedTensor, tensor_type: str, data: Bytes) -> None:
    """For the bytes of a whole tensor."""
    if not ggml.is_finite(tensor_type, data):
        raise _overflow(
            tensor, tensor_type, max(peak_magnitude(tensor.read(*span)) for span in tensor.chunks())
        )


def peak_magnitude(rows: NDArray[Any]) -> float:
    """The largest absolute value; NaN if there is one. Floats of one sign are ordered as their bits are."""
    size = rows.dtype.itemsize
    magnitude = (1 << 8 * size - 1) - 1
    bits = max(int(rows.view(f"{kind}{size}").max()) & magnitude for kind in "iu")
    return float(np.array(bits, f"u{size}").view(rows.dtype))


def _not_finite(tensor: MappedTensor, span: tuple[int, int]) -> SourceError:
    return SourceError(
        f"{tensor.name} ({tensor.derivation}) has NaN or infinite values in rows {span[0]} to {span[1] - 1}.",
        "The checkpoint is damaged. Download it again, or tell its authors.",
    )


def _overflow(tensor: MappedTensor, tensor_type: str, peak: float) -> SourceError:
    what = tensor_type if tensor_type in LIMITS else f"the F16 block scales of {tensor_type}"
    return SourceError(
        f"{tensor.name} ({tensor.derivation}) has values up to {peak:.3g}, which overflow {what}.",
        "If the checkpoint is sound, convert it to BF16 or F32, or keep this tensor so in a mix of your own.",
    )

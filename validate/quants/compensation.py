"""Judging a tensor whose weights are near the source's, but not rounded from them.

Either it was made from slightly different weights, or its quantizer carried each error into the columns not
yet rounded. Only the second makes the errors of a row cancel on the model's real inputs.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ...formats.mapped import MappedTensor
from ...formats.output import StoredTensor
from ...runtime import ggml
from ...runtime.ggml import Floats
from .bounds import TINY

# In standard errors. The rows of a tensor are rounded independently.
SIGNIFICANT = 4
# Errors that add up by this little more than independent ones say nothing.
LARGEST_RATIO = 1.1
# A row is another row's if that one leaves no more than this share of its error.
EXPLAINED_SHARE = 0.6
USUAL_ERROR_MARGIN = 1.5

Inputs = Mapping[tuple[str, int], Floats]


@dataclass(frozen=True)
class Cancellation:
    """`ratio` is the error in the tensor's outputs, over what independent errors of that size would give."""

    ratio: float
    standard_error: float

    @property
    def adds_up(self) -> bool:
        return self.ratio > max(LARGEST_RATIO, 1 + SIGNIFICANT * self.standard_error)


def errors_cancel(tensors: Sequence[Cancellation]) -> bool:
    """Over all tensors together, as a single one may gain too little to show."""
    gain = sum(1 - tensor.ratio for tensor in tensors)
    return gain > SIGNIFICANT * math.hypot(*(tensor.standard_error for tensor in tensors))


def at_unit_length(inputs: Inputs) -> Inputs:
    """A few tokens have activations that would drown those of all others."""
    return {
        key: rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), TINY)
        for key, rows in inputs.items()
    }


def measure_cancellation(mapped: MappedTensor, stored: StoredTensor, inputs: Inputs) -> Cancellation | None:
    """None for a tensor that was never multiplied with anything."""
    ratios = []
    for start, weights in _chunks(mapped):
        seen = inputs.get((stored.info.name, start // mapped.rows_per_matrix))
        if seen is None:
            continue
        residual = decoded_rows(stored, start, start + len(weights)) - weights
        independent = np.square(residual) @ np.square(seen).sum(axis=0)
        actual = np.square(residual @ seen.T).sum(axis=1)
        ratios.append(actual[independent > 0] / independent[independent > 0])
    by_row = np.concatenate(ratios) if ratios else np.empty(0)
    if by_row.size < 2:
        return None
    return Cancellation(float(by_row.mean()), float(by_row.std(ddof=1)) / math.sqrt(by_row.size))


def misplaced_row(
    mapped: MappedTensor, stored: StoredTensor, suspects: Sequence[int], usual_error: float
) -> tuple[int, int] | None:
    """A suspect that is a quantization of another row of the source, and that row."""
    held = np.concatenate([decoded_rows(stored, row, row + 1) for row in suspects])
    own = np.concatenate([ggml.widen(mapped.read(row, row + 1)) for row in suspects])
    to_beat = EXPLAINED_SHARE * np.square(held - own).sum(axis=1)
    for start, weights in _chunks(mapped):
        energies = np.vecdot(weights, weights)
        distances = np.vecdot(held, held)[:, None] - 2 * held @ weights.T + energies
        explained = (distances < to_beat[:, None]) & (distances < USUAL_ERROR_MARGIN * usual_error * energies)
        for suspect, row in np.argwhere(explained):
            if suspects[suspect] != start + row:
                return suspects[suspect], start + int(row)
    return None


def _chunks(mapped: MappedTensor) -> Iterator[tuple[int, Floats]]:
    for start, stop in mapped.chunks():
        yield start, ggml.widen(mapped.read(start, stop))


def decoded_rows(stored: StoredTensor, start: int, stop: int) -> Floats:
    data = np.frombuffer(stored.read(start, stop), np.uint8)
    return ggml.dequantize(stored.info.type, data).reshape(stop - start, -1)

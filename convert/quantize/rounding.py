"""Which tensors are compensated, and the choice between that rounding and ggml's for their rows."""

import math
import threading
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ...formats.header import TensorInfo
from ...formats.imatrix import ImportanceMatrix
from ...formats.mapped import MappedModel
from ...formats.moments import Drift, Moments
from ...formats.quants import UNQUANTIZED
from ...runtime import ggml
from ...runtime.ggml import Bytes, Floats
from .compensated import Factor, grouping, round_rows
from .coverage import EXEMPT_TENSORS, usable_importance
from .encode import Quantizer

# ggml's quantizers for these take no importance values, and ggufpress does not know their grids.
PLAIN_TYPES = (*UNQUANTIZED, "MXFP4", "TQ1_0", "TQ2_0", "Q1_0", "Q2_0")
# So many rows are rounded both ways, and compared on at least so many held-out tokens.
COMPARED_ROWS, FEWEST_COMPARED_TOKENS = 64, 8
CORRECTION_SHARES = np.array([1, 0.6, 0.3, 0], np.float32)
# Errors that cancel on real inputs are all that tells a compensated tensor from one of another model. So
# they must cancel clearly, by more where there are few rows to show it, and a correction may use up only a
# part of that.
MOST_UNCANCELLED, MOST_UNCANCELLED_IF_CORRECTED = 0.95, 0.85
CANCELLED_IN_ONE_ROW = 4
TINY = np.float32(1e-30)


def compensated_tensors(
    model: MappedModel, imatrix: ImportanceMatrix | None, infos: Iterable[TensorInfo]
) -> list[TensorInfo]:
    """Those that compensated rounding applies to. Embeddings are among them only if they are the head too.

    Without a matrix, these are the ones that it may turn out to apply to.
    """
    exact = {tensor.name: tensor.grid_type for tensor in model.tensors}
    seen = usable_importance(model, imatrix).keys() if imatrix else exact.keys()
    covered = {*(seen - EXEMPT_TENSORS), model.head}
    return [
        info for info in infos if info.name in covered and info.type not in (*PLAIN_TYPES, exact[info.name])
    ]


def most_uncancelled(model: MappedModel) -> float:
    """The share of independent errors' effect that this model's compensated errors may have."""
    rows = 1
    for tensor in model.tensors:
        is_multiplied = tensor.name == model.head or tensor.name not in EXEMPT_TENSORS
        if len(tensor.shape) > 1 and is_multiplied and not tensor.grid_type:
            rows += tensor.rows
    return min(MOST_UNCANCELLED, 1 - CANCELLED_IN_ONE_ROW / math.sqrt(rows))


@dataclass(frozen=True)
class RoundedRows:
    data: Bytes
    weights: int
    is_compensated: bool


@dataclass(frozen=True)
class _Sample:
    """The rows on which roundings are compared, and their numbers in the matrix."""

    rows: Floats
    numbers: NDArray[np.intp]


class Rounder:
    """For the matrices that share one input. Threads may share it, and each factor is computed once."""

    def __init__(self, moments: Moments, quantizer: Quantizer, most_uncancelled: float) -> None:
        self._most_uncancelled = most_uncancelled
        self._moments = moments
        self._quantizer = quantizer
        self._factors: dict[tuple[int, int], Factor] = {}
        self._lock = threading.Lock()

    def round(self, tensor_type: str, rows: Floats, first_row: int, importance: Floats | None) -> RoundedRows:
        """ggml's own blocks, unless on the held-out tokens ours give less error, and their errors cancel."""
        moments = self._moments
        if len(moments.held_out) >= FEWEST_COMPARED_TOKENS and moments.products.diagonal().any():
            compared = np.arange(0, len(rows), max(1, len(rows) // COMPARED_ROWS))
            sample = _Sample(rows[compared], first_row + compared)
            aim = rows
            if moments.drift:
                correction = self._correction(tensor_type, rows, first_row, moments.drift)
                aim = rows + self._best_share(tensor_type, sample, correction[compared]) * correction
            data = round_rows(tensor_type, aim, self._factor(tensor_type), self._quantizer)
            ours = _decoded(tensor_type, data.reshape(len(rows), -1)[compared], sample)
            theirs = _decoded(tensor_type, self._quantizer(tensor_type, sample.rows, importance), sample)
            has_less_error = self._error(ours, sample) < self._error(theirs, sample)
            if has_less_error and self._cancellation(ours - sample.rows) <= self._most_uncancelled:
                return RoundedRows(data, rows.size, is_compensated=True)
        return RoundedRows(self._quantizer(tensor_type, rows, importance), rows.size, is_compensated=False)

    def _factor(self, tensor_type: str) -> Factor:
        key = grouping(tensor_type)
        with self._lock:
            if key not in self._factors:
                self._factors[key] = Factor.of(self._moments.products, tensor_type, self._moments.tokens)
            return self._factors[key]

    def _correction(self, tensor_type: str, rows: Floats, first_row: int, drift: Drift) -> Floats:
        """What brings the rows' results nearest to the float model's, on the inputs that they will get.

        No row grows or shrinks by it, since a reader of the file could not tell that from a wrong scale.
        """
        missed = rows @ drift.of_inputs
        if drift.of_residual is not None:
            missed += drift.of_residual[first_row : first_row + len(rows)]
        factor = self._factor(tensor_type)
        correction, cheapest_growth = factor.solve(missed), factor.solve(rows)
        growth = np.vecdot(correction, rows) / np.maximum(np.vecdot(cheapest_growth, rows), TINY)
        without_growth: Floats = correction - growth[:, None] * cheapest_growth
        return without_growth

    def _best_share(self, tensor_type: str, sample: _Sample, correction: Floats) -> np.float32:
        """The share of the correction that does best on held-out text, while the errors still cancel."""
        aims = np.concatenate([sample.rows + share * correction for share in CORRECTION_SHARES])
        data = round_rows(tensor_type, aims, self._factor(tensor_type), self._quantizer)
        errors = {}
        for share, blocks in zip(CORRECTION_SHARES, np.split(data, len(CORRECTION_SHARES)), strict=True):
            stored = _decoded(tensor_type, blocks, sample)
            if not share or self._cancellation(stored - sample.rows) <= MOST_UNCANCELLED_IF_CORRECTED:
                errors[share] = self._error(stored, sample)
        return np.float32(min(errors, key=errors.__getitem__))

    def _cancellation(self, changes: Floats) -> float:
        """The error in the rows' own results, over what independent errors of that size would give."""
        held_out = self._moments.held_out
        inputs = held_out / np.maximum(np.linalg.norm(held_out, axis=1, keepdims=True), TINY)
        independent = np.square(changes) @ np.square(inputs).sum(axis=0)
        actual = np.square(changes @ inputs.T).sum(axis=1)
        return float((actual / np.maximum(independent, TINY)).mean())

    def _error(self, stored: Floats, sample: _Sample) -> float:
        """The squared distance from the float model's results, on the held-out tokens."""
        errors = self._moments.held_out @ (sample.rows - stored).T
        drift = self._moments.drift
        if drift:
            errors += drift.held_out_inputs @ sample.rows.T
            if drift.held_out_residual is not None:
                errors += drift.held_out_residual[:, sample.numbers]
        return float(np.square(errors).sum(dtype=np.float64))


def _decoded(tensor_type: str, blocks: Bytes, sample: _Sample) -> Floats:
    return ggml.dequantize(tensor_type, ggml.as_bytes(blocks)).reshape(sample.rows.shape)

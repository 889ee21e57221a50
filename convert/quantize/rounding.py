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
from ...formats.tensor_types import block_weights
from ...runtime import ggml
from ...runtime.ggml import Bytes, Floats
from .compensated import Factor, round_rows
from .coverage import EXEMPT_TENSORS, usable_importance
from .encode import Quantizer

# ggml's quantizers for these take no importance values, and ggufpress does not know their grids.
PLAIN_TYPES = (*UNQUANTIZED, "MXFP4", "TQ1_0", "TQ2_0", "Q1_0", "Q2_0")
# So many rows are rounded both ways, and compared on at least so many held-out tokens.
COMPARED_ROWS, FEWEST_COMPARED_TOKENS = 32, 8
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
    """The rows on which roundings are compared, and how far earlier errors put their held-out results off."""

    rows: Floats
    drift: Floats | None


class Rounder:
    """For the matrices that share one input. Threads may share it, and each factor is computed once."""

    def __init__(
        self, moments: Moments, quantizer: Quantizer, most_uncancelled: float, threads: int = 1
    ) -> None:
        self._threads = threads
        self._held_out_squares = np.square(moments.held_out).sum(axis=0)
        self._most_uncancelled = most_uncancelled
        self._moments = moments
        self._quantizer = quantizer
        self._factors: dict[int, Factor] = {}
        self._lock = threading.Lock()

    def round(self, tensor_type: str, rows: Floats, first_row: int, importance: Floats | None) -> RoundedRows:
        """ggml's own blocks, unless on the held-out tokens ours give less error, and their errors cancel."""
        moments = self._moments
        if len(moments.held_out) >= FEWEST_COMPARED_TOKENS and moments.products.diagonal().any():
            compared = np.arange(0, len(rows), max(1, len(rows) // COMPARED_ROWS))
            sample = self._sample(rows, first_row, compared)
            aim = rows
            if moments.drift:
                correction = self._correction(tensor_type, rows, first_row, moments.drift)
                aim = rows + self._best_share(tensor_type, sample, correction[compared]) * correction
            data = round_rows(tensor_type, aim, self._factor(tensor_type), self._quantizer)
            ours = _decoded(tensor_type, data.reshape(len(rows), -1)[compared], sample)
            theirs = _decoded(tensor_type, self._quantizer(tensor_type, sample.rows, importance), sample)
            (error, uncancelled), (their_error, _) = self._judged(ours, sample), self._judged(theirs, sample)
            if error < their_error and uncancelled <= self._most_uncancelled:
                return RoundedRows(data, rows.size, is_compensated=True)
        return RoundedRows(self._quantizer(tensor_type, rows, importance), rows.size, is_compensated=False)

    def _factor(self, tensor_type: str) -> Factor:
        block, moments = block_weights(tensor_type), self._moments
        with self._lock:
            if block not in self._factors:
                self._factors[block] = Factor.of(moments.products, block, moments.tokens, self._threads)
            return self._factors[block]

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
            error, uncancelled = self._judged(_decoded(tensor_type, blocks, sample), sample)
            if not share or uncancelled <= MOST_UNCANCELLED_IF_CORRECTED:
                errors[share] = error
        return np.float32(min(errors, key=errors.__getitem__))

    def _judged(self, stored: Floats, sample: _Sample) -> tuple[float, float]:
        """On the held-out tokens: the squared distance from the float model's results, and the error in the
        rows' own results over what independent errors of that size would give.
        """
        changes = sample.rows - stored
        errors = self._moments.held_out @ changes.T
        independent = np.square(changes) @ self._held_out_squares
        uncancelled = np.square(errors).sum(axis=0) / np.maximum(independent, TINY)
        if sample.drift is not None:
            errors += sample.drift
        return float(np.square(errors).sum(dtype=np.float64)), float(uncancelled.mean())

    def _sample(self, rows: Floats, first_row: int, compared: NDArray[np.intp]) -> _Sample:
        drift = self._moments.drift
        if not drift:
            return _Sample(rows[compared], None)
        missed = drift.held_out_inputs @ rows[compared].T
        if drift.held_out_residual is not None:
            missed += drift.held_out_residual[:, first_row + compared]
        return _Sample(rows[compared], missed)


def _decoded(tensor_type: str, blocks: Bytes, sample: _Sample) -> Floats:
    return ggml.dequantize(tensor_type, ggml.as_bytes(blocks)).reshape(sample.rows.shape)

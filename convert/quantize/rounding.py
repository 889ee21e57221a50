"""Which tensors are compensated, and the choice between that rounding and ggml's for their rows."""

import math
import threading
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from ...formats.header import TensorInfo
from ...formats.imatrix import ImportanceMatrix
from ...formats.mapped import MappedModel
from ...formats.moments import Drift, Moments, RowNumbers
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
CORRECTION_SHARES = np.array([1, 0.8, 0.6, 0.45, 0.3, 0.2, 0.1, 0.05], np.float32)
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
    numbers: RowNumbers
    drift: Floats | None


class Rounder:
    """For the matrices that share one input. Threads may share it, and each factor is computed once."""

    def __init__(
        self,
        moments: Moments,
        quantizer: Quantizer,
        most_uncancelled: float,
        threads: int = 1,
        *,
        thorough: bool = False,
    ) -> None:
        self._thorough = thorough
        self._threads = threads
        squares = np.square(moments.held_out)
        # `read_back` takes every input at unit length, even those that count for less in the moments.
        self._token_weights = 1 / np.maximum(squares.sum(axis=1), TINY)
        self._held_out_squares = self._token_weights @ squares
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
            numbers = first_row + np.arange(len(rows))
            sample = self._sample(rows[compared], numbers[compared])
            aim = rows
            if moments.drift and (share := self._best_share(tensor_type, sample, moments.drift)):
                aim = rows + share * self._correction(tensor_type, rows, numbers, moments.drift)
            data = round_rows(tensor_type, aim, self._factor(tensor_type), self._quantizer, self._thorough)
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

    def _correction(self, tensor_type: str, rows: Floats, numbers: RowNumbers, drift: Drift) -> Floats:
        """What brings the rows' results nearest to the float model's, on the inputs that they will get.

        No row grows or shrinks by it, since a reader of the file could not tell that from a wrong scale.
        """
        both = np.concatenate([drift.missed(rows, numbers), rows])
        correction, cheapest_growth = np.split(self._factor(tensor_type).solve(both), 2)
        growth = np.vecdot(correction, rows) / np.maximum(np.vecdot(cheapest_growth, rows), TINY)
        without_growth: Floats = correction - growth[:, None] * cheapest_growth
        return without_growth

    def _best_share(self, tensor_type: str, sample: _Sample, drift: Drift) -> np.float32:
        """The share of the correction that does best on held-out text, while the errors still cancel.

        Rounding errs alike wherever it aims. One error serves all shares, so that chance does not decide.
        """
        correction = self._correction(tensor_type, sample.rows, sample.numbers, drift)
        data = round_rows(tensor_type, sample.rows, self._factor(tensor_type), self._quantizer)
        stored = _decoded(tensor_type, data, sample)
        error, uncancelled = self._judged(stored, sample)
        errors = {np.float32(0): error}
        # On other text a correction has been seen to weigh 1.7 times as much, so it gets half of the room.
        most_uncancelled = min(MOST_UNCANCELLED_IF_CORRECTED, (1 + uncancelled) / 2)
        for share in CORRECTION_SHARES:
            error, uncancelled = self._judged(stored + share * correction, sample)
            if uncancelled <= most_uncancelled:
                errors[share] = error
        return min(errors, key=errors.__getitem__)

    def _judged(self, stored: Floats, sample: _Sample) -> tuple[float, float]:
        """On the held-out tokens: the squared distance from the float model's results, and the error in the
        rows' own results over what independent errors of that size would give.
        """
        changes = sample.rows - stored
        errors = self._moments.held_out @ changes.T
        independent = np.square(changes) @ self._held_out_squares
        uncancelled = self._token_weights @ np.square(errors) / np.maximum(independent, TINY)
        if sample.drift is not None:
            errors += sample.drift
        return float(np.square(errors).sum(dtype=np.float64)), float(uncancelled.mean())

    def _sample(self, rows: Floats, numbers: RowNumbers) -> _Sample:
        drift = self._moments.drift
        return _Sample(rows, numbers, drift.missed_on_held_out(rows, numbers) if drift else None)


def _decoded(tensor_type: str, blocks: Bytes, sample: _Sample) -> Floats:
    return ggml.dequantize(tensor_type, ggml.as_bytes(blocks)).reshape(sample.rows.shape)

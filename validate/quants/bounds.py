"""How far stored weights may lie from the mapped ones.

Errors are squared, and relative to the weights' own energy: zeros in their place score 1, and other weights
of the same size about 2.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ...convert.quantize.encode import LARGEST_QUANTIZED
from ...formats.quants import UNQUANTIZED
from ...formats.tensor_types import block_weights
from ...runtime import ggml
from ...runtime.ggml import Floats
from .rounding import RELATIVE_TIE, SourceOrder, keeps_order

# What ggml's quantizers lose of normally distributed weights.
TYPICAL_ERROR = {
    "F16": 4.3e-8, "BF16": 2.8e-6, "Q8_0": 2.9e-5, "Q6_K": 3.2e-4, "Q5_K": 1.3e-3, "Q5_1": 1.4e-3,
    "Q5_0": 1.8e-3, "Q4_K": 5.1e-3, "IQ4_NL": 5.8e-3, "IQ4_XS": 5.9e-3, "Q4_1": 6.2e-3, "Q4_0": 7.4e-3,
    "MXFP4": 0.013, "Q3_K": 0.023, "IQ3_S": 0.028, "IQ3_XXS": 0.046, "IQ2_S": 0.071, "Q2_K": 0.088,
    "IQ2_XS": 0.09, "IQ2_XXS": 0.12, "IQ1_S": 0.24, "IQ1_M": 0.34, "Q1_0": 0.36, "Q2_0": 0.52,
    "TQ1_0": 0.66, "TQ2_0": 0.66,
}  # fmt: skip
SEGMENT_WEIGHTS = 256
# An outlier in every block, which rounds all its neighbours away, costs 17 times the typical error.
SEGMENT_MARGIN = 30
CHUNK_MARGIN = 2
# Importance values trade plain error away, without limit in a few blocks and several times in many.
IMATRIX_MARGIN = 20
FEW_SEGMENTS = 64
# A right row of a real model has been seen with 11 times the typical error.
ROW_MARGIN = 20
BLOCK_WEIGHTS = 32
# How far a scale may be off, in units of the type's typical error in one weight.
TENSOR_SCALE_MARGIN, ROW_SCALE_MARGIN = 0.4, 1.5
LARGEST_SCALE_ERROR = 0.4
# Of the source's row, a foreign row holds nothing, and Q1_0 still two thirds.
LEAST_SHARE = 0.4
# Of the squared error, rounding puts almost none into a common offset.
OFFSET_SHARE = 0.25
# A wrong scale or offset counts only where it costs more than so much of ggml's own error, and the typical.
HARMLESS, NEGLIGIBLE = 1.1, 0.01
IMPORTANCE_TRIALS = 3
# Another converter may compute a tensor, such as RoPE's factors, in another order.
F32_TOLERANCE = 1e-4
F16_UNDERFLOW = 2.0**-24
TINY = np.float32(1e-30)
# In a row stored as zeros, the sums cancel only to this share of its energy, as their order varies by CPU.
SUMMING_NOISE = 1e-4
WORST_ROWS = 32


@dataclass(frozen=True)
class Fault:
    """`text` completes a sentence about the rows of a chunk, or about one `row`.

    Error-compensating rounding can cause a fault that is not `certain`.
    """

    text: str
    row: int | None = None
    certain: bool = True


@dataclass(frozen=True)
class Difference:
    """No rounding gives the `unrounded` rows. `worst` has the largest relative errors by row."""

    error: float = 0.0
    energy: float = 0.0
    fault: Fault | None = None
    unrounded: tuple[int, ...] = ()
    worst: Mapping[int, float] = field(default_factory=dict)


@dataclass(frozen=True)
class _Fit:
    """For each row, its relative error, two estimates of the factor on it, and the sum of its residual.

    Rounding to the nearest level gives an `along` of 1, and a scale by least squares an `across` of 1. So a
    right row has 1 between the two.
    """

    error: Any
    along: Any
    across: Any
    total: Any

    @classmethod
    def of(cls, weights: Floats, residual: Floats, energies: Floats) -> Self:
        squares = np.vecdot(residual, residual)
        products = np.vecdot(residual, weights)
        return cls.of_sums(squares, products, residual.sum(axis=1), energies)

    @classmethod
    def of_sums(cls, squares: Floats, products: Floats, total: Floats, energies: Floats) -> Self:
        error, along = squares / energies, 1 + products / energies
        stored_energy = 2 * along - 1 + error
        across = np.where(stored_energy < SUMMING_NOISE, 0, stored_energy / np.maximum(along, TINY))
        return cls(error, along, across, total)

    @classmethod
    def of_blocks(cls, weights: Floats, residual: Floats) -> Self:
        blocks = weights.reshape(-1, BLOCK_WEIGHTS)
        return cls.of(blocks, residual.reshape(blocks.shape), np.maximum(np.vecdot(blocks, blocks), TINY))

    def median(self) -> Self:
        return type(self)(*np.median([self.error, self.along, self.across, self.total], axis=1))

    def is_scaled(self, tolerance: float) -> Any:
        return (self.along > 1 + tolerance) | (self.across < 1 - tolerance)


class SourceRows:
    """One chunk of mapped rows. `compiled` gives the same verdicts sooner, once numba has been imported."""

    def __init__(self, rows: Floats, *, compiled: bool = False, tie: float = RELATIVE_TIE) -> None:
        self.rows = rows
        self.compiled = compiled
        self.order = SourceOrder(rows, tie)

    @cached_property
    def energies(self) -> Floats:
        return _segment_energies(self.rows.reshape(-1))

    @cached_property
    def row_energies(self) -> Floats:
        energies: Floats = np.maximum(np.vecdot(self.rows, self.rows), TINY)
        return energies

    def compare_exactly(self, stored: Floats) -> Difference:
        mapped = self.rows.reshape(-1)
        close = np.array_equal(stored, mapped) or np.allclose(stored, mapped, rtol=F32_TOLERANCE, atol=1e-12)
        return Difference(fault=None if close else Fault("hold other values than the source"))

    @np.errstate(all="ignore")
    def compare(self, tensor_type: str, stored: Floats, with_imatrix: bool) -> Difference:
        """`stored` is overwritten."""
        fit, unrounded = self._subtract(tensor_type, stored)
        residual = stored.reshape(self.rows.shape)
        errors = _segment_energies(stored)
        error = float(errors.sum(dtype=np.float64))
        energy = float(self.energies.sum(dtype=np.float64))
        if not np.isfinite(error) and not np.isfinite(stored).all():
            return Difference(error, energy, Fault("hold NaN or infinite values"))
        excess = errors - SEGMENT_WEIGHTS * _underflow(tensor_type) ** 2
        if ((errors == self.energies) & (excess > 0)).any():
            return Difference(error, energy, Fault("hold zeros in place of weights"))
        if tensor_type in UNQUANTIZED:
            return Difference(error, energy, self._too_far(tensor_type, excess, with_imatrix=False))
        fault = (
            self._foreign_row(tensor_type, residual, fit)
            or self._scaled_or_shifted(tensor_type, residual, fit, with_imatrix)
            or self._too_far(tensor_type, excess, with_imatrix)
            or self._distant_row(tensor_type, residual, fit)
        )
        worst = {int(row): float(fit.error[row]) for row in np.argsort(-fit.error)[:WORST_ROWS]}
        return Difference(error, energy, fault, tuple(unrounded.tolist()), worst)

    def _subtract(self, tensor_type: str, stored: Floats) -> tuple[_Fit, NDArray[np.intp]]:
        """Turns `stored` into the residual. Returns its fit, and the rows that no rounding gives."""
        if self.compiled and keeps_order(tensor_type):
            from .one_pass import subtract

            squares, products, total, unrounded = subtract(self.rows, stored, self.order.tie)
            return _Fit.of_sums(squares, products, total, self.row_energies), unrounded
        unrounded = self.order.broken_rows(tensor_type, stored)
        residual = np.subtract(stored, self.rows.reshape(-1), out=stored).reshape(self.rows.shape)
        return _Fit.of(self.rows, residual, self.row_energies), unrounded

    def _too_far(self, tensor_type: str, excess: Floats, with_imatrix: bool) -> Fault | None:
        certain = tensor_type in UNQUANTIZED
        if not self._is_plausible(tensor_type, float(excess.sum()), with_imatrix):
            return Fault(f"lie too far from the source for {tensor_type}", certain=certain)
        if not with_imatrix and (excess > SEGMENT_MARGIN * TYPICAL_ERROR[tensor_type] * self.energies).any():
            return Fault(f"hold a block that lies too far from the source for {tensor_type}", certain=certain)
        return None

    def _is_plausible(self, tensor_type: str, error: float, with_imatrix: bool) -> bool:
        margin = IMATRIX_MARGIN if with_imatrix else CHUNK_MARGIN
        energy = float(self.energies.sum(dtype=np.float64))
        if with_imatrix and self.energies.size < FEW_SEGMENTS:
            return error <= energy
        if error <= min(margin * TYPICAL_ERROR[tensor_type], 1) * energy:
            return True
        # Weights with outliers lose more than is typical. ggml shows how much these ones do.
        if not error <= energy < LARGEST_QUANTIZED**2:
            return False
        return error <= margin * float(np.square(ggml_residual(tensor_type, self.rows)).sum())

    def _scaled_or_shifted(
        self, tensor_type: str, residual: Floats, fit: _Fit, with_imatrix: bool
    ) -> Fault | None:
        """A factor or an offset keeps the order of the weights, and hides in the error of a small type."""
        bias = self._bias(tensor_type, residual, fit, margin=1)
        if not bias:
            return None
        usual = TYPICAL_ERROR[tensor_type] * self.row_energies.sum()
        harmless = HARMLESS * np.square(ggml_residual(tensor_type, self.rows)).sum() + NEGLIGIBLE * usual
        if np.square(residual).sum() <= harmless + residual.size * _underflow(tensor_type) ** 2:
            return None
        if with_imatrix and self._importance_can_bias(tensor_type):
            return None
        return Fault(f"are {bias} against the source's")

    def _bias(self, tensor_type: str, residual: Floats, fit: _Fit, margin: float) -> str | None:
        noise = math.sqrt(TYPICAL_ERROR[tensor_type])
        if fit.median().is_scaled(margin * noise * (TENSOR_SCALE_MARGIN + 4 / math.sqrt(residual.size))):
            return "scaled"
        error = float(np.vecdot(fit.error, self.row_energies))
        offset = float(fit.total.sum(dtype=np.float64)) ** 2 / residual.size
        if offset > margin * (OFFSET_SHARE + 30 / residual.size) * error:
            return "shifted"
        return None

    def _importance_can_bias(self, tensor_type: str) -> bool:
        """Weights that are nearly all alike, or a few huge ones, all round the same way."""
        for seed in range(IMPORTANCE_TRIALS):
            uneven = np.asarray(np.random.default_rng(seed).lognormal(0, 3, self.rows.shape[1]), np.float32)
            residual = ggml_residual(tensor_type, self.rows, uneven).reshape(self.rows.shape)
            if self._bias(tensor_type, residual, _Fit.of(self.rows, residual, self.row_energies), margin=0.7):
                return True
        return False

    def _foreign_row(self, tensor_type: str, residual: Floats, fit: _Fit) -> Fault | None:
        """A row that has little of the source's row in it, or far too much."""
        suspects = (fit.along < LEAST_SHARE) | fit.is_scaled(LARGEST_SCALE_ERROR)
        for row, found, own in self._by_blocks(tensor_type, residual, fit, suspects):
            scaled = found.is_scaled(LARGEST_SCALE_ERROR) and found.error > CHUNK_MARGIN * own.error
            if scaled or found.along < LEAST_SHARE * own.along:
                return Fault(f"is no {tensor_type} quantization of the source's row", row)
        return None

    def _distant_row(self, tensor_type: str, residual: Floats, fit: _Fit) -> Fault | None:
        typical = TYPICAL_ERROR[tensor_type]
        most_error = min(ROW_MARGIN * typical, 1)
        most_scale = ROW_SCALE_MARGIN * math.sqrt(typical)
        suspects = (fit.error > most_error) | fit.is_scaled(most_scale)
        for row, found, own in self._by_blocks(tensor_type, residual, fit, suspects):
            far = found.error > max(most_error, min(ROW_MARGIN * own.error, 1))
            if (far or found.is_scaled(most_scale)) and found.error > CHUNK_MARGIN * own.error:
                return Fault(f"lies too far from the source's row for {tensor_type}", row, certain=False)
        return None

    def _by_blocks(
        self, tensor_type: str, residual: Floats, fit: _Fit, suspects: Any
    ) -> Iterator[tuple[int, _Fit, _Fit]]:
        """Each suspect's median block, as stored and as ggml rounds it. One column can spoil any block."""
        visible = fit.error * self.row_energies > residual.shape[1] * _underflow(tensor_type) ** 2
        for row in np.flatnonzero(suspects & visible):
            weights = self.rows[row : row + 1]
            own = _Fit.of_blocks(weights, ggml_residual(tensor_type, weights))
            yield int(row), _Fit.of_blocks(weights, residual[row]).median(), own.median()


def ggml_residual(tensor_type: str, rows: Floats, importance: Floats | None = None) -> Floats:
    if importance is None and ggml.aborts_without_importance(tensor_type):
        importance = np.ones_like(rows[0])
    return ggml.dequantize(tensor_type, ggml.quantize(tensor_type, rows, importance)) - rows.reshape(-1)


def _segment_energies(values: Floats) -> Floats:
    spare = -values.size % SEGMENT_WEIGHTS
    if spare:
        values = np.pad(values, (0, spare))
    segments = values.reshape(-1, SEGMENT_WEIGHTS)
    energies: Floats = np.vecdot(segments, segments)
    return energies


def _underflow(tensor_type: str) -> float:
    """The size of weights that are lost because their F16 scale is: a scale spans up to 4,096 steps."""
    block = block_weights(tensor_type)
    return F16_UNDERFLOW * (1 if block == 1 else 4096 if block == SEGMENT_WEIGHTS else 128)

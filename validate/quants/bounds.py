"""How far stored weights may lie from the mapped ones.

Errors are squared, and relative to the weights' own energy: zeros in their place score 1, and other weights
of the same size about 2.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ...convert.quantize.encode import LARGEST_QUANTIZED
from ...formats.tensor_types import block_weights
from ...runtime import ggml
from ...runtime.ggml import Floats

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
# Another converter may compute a tensor, such as RoPE's factors, in another order.
F32_TOLERANCE = 1e-4
F16_UNDERFLOW = 2.0**-24


@dataclass(frozen=True)
class Difference:
    """`fault` completes a sentence about the rows; it is empty if they are as close as they should be."""

    error: float = 0.0
    energy: float = 0.0
    fault: str = ""


class SourceRows:
    """One chunk of mapped rows."""

    def __init__(self, rows: Floats) -> None:
        self.rows = rows

    @cached_property
    def energies(self) -> Floats:
        return _segment_energies(self.rows.reshape(-1))

    def compare_exactly(self, stored: Floats) -> Difference:
        mapped = self.rows.reshape(-1)
        close = np.array_equal(stored, mapped) or np.allclose(stored, mapped, rtol=F32_TOLERANCE, atol=1e-12)
        return Difference(fault="" if close else "hold other values than the source")

    def compare(self, tensor_type: str, stored: Floats, with_imatrix: bool) -> Difference:
        """`stored` is overwritten."""
        with np.errstate(all="ignore"):
            errors = _segment_energies(np.subtract(stored, self.rows.reshape(-1), out=stored))
            error, energy = float(errors.sum(dtype=np.float64)), float(self.energies.sum(dtype=np.float64))
            excess = errors - SEGMENT_WEIGHTS * _underflow(tensor_type) ** 2
            worst_right = SEGMENT_MARGIN * TYPICAL_ERROR[tensor_type]
            if not np.isfinite(error) and not np.isfinite(stored).all():
                fault = "hold NaN or infinite values"
            elif ((errors == self.energies) & (excess > 0)).any():
                fault = "hold zeros in place of weights"
            elif not self._is_plausible(tensor_type, float(excess.sum()), energy, with_imatrix):
                fault = f"lie too far from the source for {tensor_type}"
            elif not with_imatrix and (excess > worst_right * self.energies).any():
                fault = f"hold a block that lies too far from the source for {tensor_type}"
            else:
                fault = ""
        return Difference(error, energy, fault)

    def _is_plausible(self, tensor_type: str, error: float, energy: float, with_imatrix: bool) -> bool:
        margin = IMATRIX_MARGIN if with_imatrix else CHUNK_MARGIN
        if with_imatrix and self.energies.size < FEW_SEGMENTS:
            return error <= energy
        if error <= min(margin * TYPICAL_ERROR[tensor_type], 1) * energy:
            return True
        # Weights with outliers lose more than is typical. ggml shows how much these ones do.
        if not error <= energy < LARGEST_QUANTIZED**2:
            return False
        uniform = np.ones_like(self.rows[0]) if ggml.aborts_without_importance(tensor_type) else None
        again = ggml.dequantize(tensor_type, ggml.quantize(tensor_type, self.rows, uniform))
        return error <= margin * float(_segment_energies(again - self.rows.reshape(-1)).sum())


def _segment_energies(values: Floats) -> Floats:
    if spare := -values.size % SEGMENT_WEIGHTS:
        values = np.pad(values, (0, spare))
    segments = values.reshape(-1, SEGMENT_WEIGHTS)
    energies: Floats = np.einsum("ij,ij->i", segments, segments)
    return energies


def _underflow(tensor_type: str) -> float:
    """The size of weights that are lost because their F16 scale is: a scale spans up to 4,096 steps."""
    block = block_weights(tensor_type)
    return F16_UNDERFLOW * (1 if block == 1 else 4096 if block == SEGMENT_WEIGHTS else 128)

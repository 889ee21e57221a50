"""What rounding keeps of the weights, whoever chose the scales.

A quantizer that takes each weight to its nearest level cannot put two weights with one scale in the opposite
order. That holds for any scale and any importance matrix, so it tells this row from a similar one even at two
bits. The IQ2 and IQ3 types round eight weights at once, and keep their signs instead.
"""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ...convert.quantize.coverage import GROUP_WEIGHTS
from ...formats.tensor_types import block_weights
from ...runtime.ggml import Floats

# How many of eight signs a type may change. Three of them store seven, and derive the last from parity.
FLIPPED_SIGNS = {"IQ3_S": 0, "IQ2_S": 0, "IQ3_XXS": 1, "IQ2_XS": 1, "IQ2_XXS": 1}
# Where its search ends at a negative scale, ggml stores a whole group with the opposite signs.
NEGATED_GROUP = 6
KEEP_NOTHING = ("IQ1_S", "IQ1_M")
# Another converter may fold a factor into a tensor with another rounding, or pass it through F16.
RELATIVE_TIE, SMALLEST_SIGNED = 1e-5, 2.0**-23


class SourceOrder:
    def __init__(self, rows: Floats) -> None:
        self.rows = rows

    @cached_property
    def _slopes(self) -> Floats:
        """From each weight to the next: 1 if it rises, -1 if it falls, 0 for a tie or another scale."""
        weights = self.rows.reshape(-1)
        steps = np.zeros_like(weights)
        np.subtract(weights[1:], weights[:-1], out=steps[:-1])
        steps[GROUP_WEIGHTS - 1 :: GROUP_WEIGHTS] = 0
        tie = RELATIVE_TIE * np.abs(weights)
        return np.subtract(steps > tie, steps < -tie, dtype=np.float32)

    def broken_rows(self, tensor_type: str, stored: Floats) -> NDArray[np.intp]:
        """The rows of `stored` that no rounding of the source's gives."""
        if tensor_type in KEEP_NOTHING or block_weights(tensor_type) == 1:
            return np.empty(0, np.intp)
        if tensor_type in FLIPPED_SIGNS:
            return self._with_other_signs(stored, FLIPPED_SIGNS[tensor_type])
        steps = np.zeros_like(stored)
        np.subtract(stored[1:], stored[:-1], out=steps[:-1])
        steps *= self._slopes
        return np.flatnonzero(steps.reshape(self.rows.shape).min(axis=1) < 0)

    def _with_other_signs(self, stored: Floats, allowed: int) -> NDArray[np.intp]:
        weights = self.rows.reshape(-1)
        flipped = (stored * np.sign(weights) < 0) & (np.abs(weights) > SMALLEST_SIGNED)
        counts = np.bitwise_count(np.packbits(flipped)).reshape(len(self.rows), -1)
        return np.flatnonzero(((counts > allowed) & (counts < NEGATED_GROUP)).any(axis=1))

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
# peft merges an adapter in the base's 16 bits, and may round both the change and the sum.
TIE_AFTER_MERGING = 2.0**-6
# So many at a time stay in the processor's cache, and their temporaries cost no page faults.
CACHED_WEIGHTS = 1 << 15


def keeps_order(tensor_type: str) -> bool:
    return tensor_type not in (*KEEP_NOTHING, *FLIPPED_SIGNS) and block_weights(tensor_type) > 1


class SourceOrder:
    def __init__(self, rows: Floats, tie: float) -> None:
        self.rows, self.tie = rows, tie

    @cached_property
    def _steps(self) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """Whether each weight rises to the next, and whether it falls.

        A tie or another scale does neither.
        """
        weights = self.rows.reshape(-1)
        rises, falls = np.zeros((2, weights.size), np.bool_)
        for start in range(0, weights.size, CACHED_WEIGHTS):
            some = weights[start : start + CACHED_WEIGHTS]
            steps = some[1:] - some[:-1]
            tie = self.tie * np.abs(some[:-1])
            np.greater(steps, tie, out=rises[start : start + steps.size])
            np.less(steps, -tie, out=falls[start : start + steps.size])
        rises[GROUP_WEIGHTS - 1 :: GROUP_WEIGHTS] = falls[GROUP_WEIGHTS - 1 :: GROUP_WEIGHTS] = False
        return rises, falls

    def broken_rows(self, tensor_type: str, stored: Floats) -> NDArray[np.intp]:
        """The rows of `stored` that no rounding of the source's gives."""
        if tensor_type in FLIPPED_SIGNS:
            return self._with_other_signs(stored, FLIPPED_SIGNS[tensor_type])
        if not keeps_order(tensor_type):
            return np.empty(0, np.intp)
        (rises, falls) = self._steps
        found = [np.empty(0, np.intp)]
        for start in range(0, stored.size, CACHED_WEIGHTS):
            some = stored[start : start + CACHED_WEIGHTS]
            here = slice(start, start + some.size - 1)
            swapped = (some[1:] < some[:-1]) & rises[here]
            swapped |= (some[1:] > some[:-1]) & falls[here]
            if swapped.any():
                found.append(np.unique((start + np.flatnonzero(swapped)) // self.rows.shape[1]))
        return np.unique(np.concatenate(found))

    def _with_other_signs(self, stored: Floats, allowed: int) -> NDArray[np.intp]:
        weights = self.rows.reshape(-1)
        flipped = (stored * np.sign(weights) < 0) & (np.abs(weights) > SMALLEST_SIGNED)
        counts = np.bitwise_count(np.packbits(flipped)).reshape(len(self.rows), -1)
        return np.flatnonzero(((counts > allowed) & (counts < NEGATED_GROUP)).any(axis=1))

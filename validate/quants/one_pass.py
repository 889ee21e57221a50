"""The order and the sums of each stored row in one compiled pass, where numpy needs one for each."""

import numba
import numpy as np
from numba import types
from numpy.typing import NDArray

from ...convert.quantize.coverage import GROUP_WEIGHTS
from ...convert.quantize.kernels.compiled import COMPILING, compiled
from ...runtime.ggml import Floats

# numba's cache notices no change outside this file, so constants from elsewhere are passed in.
SIGNATURE = types.void(*[types.voidptr] * 3, *[types.intp] * 3, types.float32)


def subtract(weights: Floats, stored: Floats, tie: float) -> tuple[Floats, Floats, Floats, NDArray[np.intp]]:
    """Turns `stored` into the residual.

    Returns for each row the residual's sum of squares, its product with the weights and its plain sum; then
    the rows in which two neighbours of one group have changed their order.
    """
    with COMPILING:
        native = compiled(_subtract, SIGNATURE)
    weights, sums = np.ascontiguousarray(weights), np.empty((4, len(weights)), np.float32)
    addresses = weights.ctypes.data, stored.ctypes.data, sums.ctypes.data
    native.ctypes(*addresses, *weights.shape, GROUP_WEIGHTS, tie)
    return sums[0], sums[1], sums[2], np.flatnonzero(sums[3])


def _subtract(
    weights_at: int, stored_at: int, sums_at: int, rows: int, width: int, group: int, tie: float
) -> None:
    weights = numba.carray(weights_at, (rows, width), np.float32)
    stored = numba.carray(stored_at, (rows, width), np.float32)
    sums = numba.carray(sums_at, (4, rows), np.float32)
    for row in range(rows):
        sums[3, row] = _has_swap(weights[row], stored[row], np.int32(group - 1), tie)
        sums[0, row], sums[1, row], sums[2, row] = _subtract_row(weights[row], stored[row])


@numba.njit  # type: ignore[untyped-decorator]
def _has_swap(weights: Floats, stored: Floats, last_in_group: int, tie: float) -> bool:
    found = np.int32(0)
    for i in range(len(weights) - 1):
        step, least = weights[i + 1] - weights[i], tie * abs(weights[i])
        swapped = (stored[i + 1] < stored[i]) & (step > least) | (stored[i + 1] > stored[i]) & (step < -least)
        same_group = np.int32(np.int32(i) & last_in_group) != last_in_group
        found = np.int32(found | (swapped & same_group))
    return bool(found)


# The sums may be taken in any order, which lets them use vectors. NaN and infinity keep their meaning.
@numba.njit(fastmath={"reassoc"})  # type: ignore[untyped-decorator]
def _subtract_row(weights: Floats, stored: Floats) -> tuple[np.float32, np.float32, np.float32]:
    squares = products = total = np.float32(0)
    for i in range(len(weights)):
        stored[i] = residual = stored[i] - weights[i]
        squares += residual * residual
        products += residual * weights[i]
        total += residual
    return squares, products, total

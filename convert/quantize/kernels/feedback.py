"""Rounding a block column by column, with each error carried into the columns after it.

Rows lie along the last axis of every array, so that each loop over them is vectorized.
"""

from typing import Any

import numba
import numpy as np
from numba import types
from numpy.typing import NDArray

from ....runtime.ggml import Bytes, Floats
from .compiled import COMPILING, compiled

ROWS_AT_ONCE = 64


def _round_block(
    wanted_at: Any, carry_at: Any, costs_at: Any, steps_at: Any, least_at: Any, values_at: Any,
    levels_at: Any, chosen_at: Any, columns: int, groups: int, trials: int, count: int, rows: int,
) -> None:  # fmt: skip
    wanted = numba.carray(wanted_at, (columns, rows))
    carry, costs = numba.carray(carry_at, (columns, columns)), numba.carray(costs_at, columns)
    steps, least = numba.carray(steps_at, (groups, trials, rows)), numba.carray(least_at, (groups, rows))
    values = numba.carray(values_at, count)
    levels, chosen = numba.carray(levels_at, (columns, rows)), numba.carray(chosen_at, (groups, rows))
    size, is_even = columns // groups, values[count - 1] - values[0] == count - 1
    # ggml's dot products may negate a weight, which Q8_0's lowest level does not survive.
    lowest, highest = values[1] if count == 256 else values[0], values[count - 1]
    errors = np.empty((columns, ROWS_AT_ONCE), np.float32)
    shifted, aims, tried = np.empty((3, size, ROWS_AT_ONCE), np.float32)
    tried_levels = np.empty((size, ROWS_AT_ONCE), np.float32)
    best, loss, inverse, value = np.empty((4, ROWS_AT_ONCE), np.float32)
    for top in range(0, rows, ROWS_AT_ONCE):
        for group in range(groups):
            first, base = group * size, least[group, top:]
            for j in range(size):
                aim, given = shifted[j], wanted[first + j, top:]
                for r in range(ROWS_AT_ONCE):
                    aim[r] = given[r]
                for i in range(first):
                    share, error = carry[i, first + j], errors[i]
                    for r in range(ROWS_AT_ONCE):
                        aim[r] += share * error[r]
            best[:] = np.inf
            for trial in range(trials):
                step = steps[group, trial, top:]
                for r in range(ROWS_AT_ONCE):
                    loss[r], inverse[r] = 0, np.float32(1) / step[r] if step[r] else np.float32(0)
                for j in range(size):
                    aim, level, given, start = aims[j], tried_levels[j], wanted[first + j, top:], shifted[j]
                    for r in range(ROWS_AT_ONCE):
                        aim[r] = start[r]
                    for i in range(j):
                        share, error = carry[first + i, first + j], tried[i]
                        for r in range(ROWS_AT_ONCE):
                            aim[r] += share * error[r]
                    if is_even:
                        for r in range(ROWS_AT_ONCE):
                            value[r] = min(max(np.rint((aim[r] - base[r]) * inverse[r]), lowest), highest)
                        for r in range(ROWS_AT_ONCE):
                            level[r] = value[r] - values[0]
                    else:
                        value[:], level[:] = lowest, 0
                        for k in range(1, count):
                            gap = values[k] - values[k - 1]
                            border = values[k] - gap / np.float32(2)
                            for r in range(ROWS_AT_ONCE):
                                above = np.float32(aim[r] * inverse[r] > border)
                                value[r] += above * gap
                                level[r] += above
                    error, cost = tried[j], costs[first + j]
                    for r in range(ROWS_AT_ONCE):
                        value[r] = base[r] + step[r] * value[r]
                    for r in range(ROWS_AT_ONCE):
                        error[r] = given[r] - value[r]
                    for r in range(ROWS_AT_ONCE):
                        loss[r] += cost * (aim[r] - value[r]) * (aim[r] - value[r])
                for r in range(ROWS_AT_ONCE):
                    if trial == 0 or loss[r] < best[r]:
                        best[r], chosen[group, top + r] = loss[r], trial
                        for j in range(size):
                            errors[first + j, r], levels[first + j, top + r] = tried[j, r], tried_levels[j, r]


_FLOATS, _BYTES = types.CPointer(types.float32), types.CPointer(types.uint8)
_SIGNATURE = types.void(*[_FLOATS] * 6, _BYTES, _BYTES, *[types.intp] * 5)


def round_block(
    wanted: Floats, carry: Floats, costs: Floats, steps: Floats, least: Floats, values: Floats
) -> tuple[Bytes, Bytes]:
    """Each weight's level, and which of its `steps` each group got. The rows fill whole `ROWS_AT_ONCE`.

    `carry[i, j]` is the share of column i's error that column j makes up for, at `costs[j]` for a miss.
    """
    (columns, rows), (groups, trials, _) = wanted.shape, steps.shape
    levels, chosen = np.empty((columns, rows), np.uint8), np.empty((groups, rows), np.uint8)
    given = (wanted, carry, costs, steps, least, values)
    arrays: list[NDArray[Any]] = [*(np.ascontiguousarray(each, np.float32) for each in given), levels, chosen]
    with COMPILING:
        function = compiled(_round_block, _SIGNATURE).ctypes
    pointers = [each.ctypes.data_as(kind) for each, kind in zip(arrays, function.argtypes, strict=False)]
    function(*pointers, columns, groups, trials, len(values), rows)
    return levels, chosen

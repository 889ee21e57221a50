"""Rounding a block column by column, with each error carried into the columns after it. A row is a lane.

Each group tries some dozens of grids. They are screened without the carrying inside the group, which changes
little and costs most. The best is then rounded with it.

The heaviest group comes first, and is free to take any step: the block's units are then chosen to fit it.
"""

from collections.abc import Collection, Iterable
from functools import cache
from typing import Any

import numba
import numpy as np
from numba import types
from numpy.typing import NDArray

from ....runtime.ggml import Bytes
from ..block_layouts import BlockLayout
from .arithmetic import at_least, at_most, extreme, from_half, quick_level, reciprocal, to_half
from .compiled import COMPILING, compiled
from .lanes import (
    LANES,
    Floats,
    Span,
    bits_of,
    float_span,
    floats,
    from_bits,
    int_span,
    ints,
    routine,
    to_ints,
    where,
)
from .nonlinear import MIDPOINTS, on_grid
from .single_lanes import load_vector, multiply_add, store_vector

MOST_COLUMNS, MOST_GROUP, MOST_NUMBERS = 256, 32, 256 + 2 * 16 + 2
# In steps of the grid: how far a group's extreme, or its range, reaches past the grid, and how far the grid
# is moved off the middle of that range. The units leave room for a grid that is a little too wide.
OVERHANGS, AFFINE_OVERHANGS = np.linspace(-1.2, 1.2, 12), np.linspace(-1, 1.4, 7)
SHIFTS, UNIT_OVERHANG = np.linspace(-0.5, 0.5, 5), -0.4
# A thorough search tries every scale and min near a group's range, and coarser units too.
THOROUGH_OVERHANGS, THOROUGH_SHIFTS = np.linspace(-1, 1.6, 11), np.linspace(-0.6, 0.6, 9)
THOROUGH_REACHES = (1, 0.97, 0.94, 0.91)
# A unit that is fitted to a scale of n may be 1 / n coarser than need be.
LEAST_FITTING_SCALE = 8
# Places in the array that describes a layout to the kernel.
LOWEST, HIGHEST, LEVEL_ZERO, LOWEST_SCALE, HIGHEST_SCALE, SCALE_ZERO, IS_AFFINE, IS_UNEVEN = range(8)


@routine
def _nearest(place: Floats, grid: Any) -> Floats:
    if grid[IS_UNEVEN]:
        return on_grid(place)
    return quick_level(place, grid[LOWEST], grid[HIGHEST])


@routine
def _carried(aim: Floats, shares: Any, errors: Span, count: int) -> Floats:
    """Two sums hide the latency of each other."""
    other = floats(0)
    for i in range(count // 2):
        aim = multiply_add(floats(shares[2 * i]), errors[2 * i], aim)
        other = multiply_add(floats(shares[2 * i + 1]), errors[2 * i + 1], other)
    if count % 2:
        other = multiply_add(floats(shares[count - 1]), errors[count - 1], other)
    return aim + other


@routine
def _span_of(x: Span, size: int, grid: Any) -> tuple[Floats, Floats]:
    """What a grid must reach: the range and its middle or, without an offset, the extreme and zero."""
    if not grid[IS_AFFINE]:
        return extreme(x, size), floats(0)
    low, high = x[0], x[0]
    for j in range(size):
        low, high = at_most(x[j], low), at_least(x[j], high)
    if grid[LOWEST_SCALE] == 0:  # Such a type's least cannot be positive.
        low = at_most(low, floats(0))
    return high - low, (high + low) * 0.5


@routine
def _screen(aims: Span, costs: Any, size: int, step: Floats, least: Floats, grid: Any) -> Any:
    """The loss, and the sums from which the best step for the same levels follows."""
    inverse = reciprocal(step)
    loss, miss_by_value, value_squares = floats(0), floats(0), floats(0)
    for j in range(size):
        aim = aims[j] - least
        value = _nearest(aim * inverse, grid)
        miss, weighted = multiply_add(value, -step, aim), value * costs[j]
        loss = multiply_add(miss * costs[j], miss, loss)
        miss_by_value = multiply_add(weighted, miss, miss_by_value)
        value_squares = multiply_add(weighted, value, value_squares)
    return loss, miss_by_value, value_squares


@routine
def _scale_for(wanted: Floats, unit: Floats, grid: Any) -> Floats:
    return quick_level(wanted * reciprocal(unit), grid[LOWEST_SCALE], grid[HIGHEST_SCALE])


@routine
def _unit_for(wanted: Floats, finest: Floats, grid: Any) -> Floats:
    """An F16 of which `wanted` is a multiple, and that is not much finer than `finest`."""
    unit = wanted
    if grid[LOWEST_SCALE] != grid[HIGHEST_SCALE]:
        scale = _scale_for(wanted, finest, grid)
        unit = where(abs(scale) < LEAST_FITTING_SCALE, finest, wanted * reciprocal(scale))
    return from_half(to_half(unit))


@routine
def _finest_units(aims: Span, groups: int, size: int, usual_reach: float, grid: Any) -> tuple[Floats, Floats]:
    """Those with which the scales and the mins just reach every group."""
    steps, deepest = float_span(MOST_GROUP), floats(0)
    for group in range(groups):
        span, middle = _span_of(aims + group * size, size, grid)
        steps[group] = span / usual_reach
        deepest = at_least(steps[group] * grid[HIGHEST] * 0.5 - middle, deepest)
    largest_scale = grid[HIGHEST_SCALE] if grid[IS_AFFINE] else grid[LOWEST_SCALE]
    return extreme(steps, groups) / largest_scale, deepest / grid[HIGHEST_SCALE]


@routine
def _best_grid(aims: Span, costs: Any, size: int, units: Any, is_first: bool, trials: Any, grid: Any) -> Any:
    """The step and the least that lose least in screening. Past the first group, the units must give them."""
    best, best_step, best_least = floats(np.inf), floats(np.inf), floats(0)
    span, middle = _span_of(aims, size, grid)
    for trial in range(len(trials)):
        step, least = span / trials[trial, 0], floats(0)
        if not is_first:
            step = units[0] * _scale_for(step, units[0], grid)
        if grid[IS_AFFINE]:
            least = middle - step * trials[trial, 1]
            if not is_first:
                least = -units[1] * _scale_for(-least, units[1], grid)
        loss, miss_by_value, value_squares = _screen(aims, costs, size, step, least, grid)
        if is_first:
            change = miss_by_value * reciprocal(value_squares)
            step, loss = step + change, loss - change * miss_by_value
        wins = loss < best
        best = where(wins, loss, best)
        best_step, best_least = where(wins, step, best_step), where(wins, least, best_least)
    return best_step, best_least


@routine
def _level_of(value: Floats, grid: Any) -> Any:
    if not grid[IS_UNEVEN]:
        return to_ints(value + grid[LEVEL_ZERO])
    level = ints(0)
    for k in range(len(MIDPOINTS)):
        level += where(value > MIDPOINTS[k], ints(1), 0)
    return level


@routine
def _round_rows(
    errors: Span, aims: Span, carry: Any, costs: Any, order: Any, groups: int, trials: Any, grid: Any,
    numbers: Span,
) -> None:  # fmt: skip
    """`errors` come as the weights. `numbers` get what `BlockLayout.bit_sources` counts."""
    columns = len(costs)
    size = columns // groups
    free, free_errors = float_span(MOST_GROUP), float_span(MOST_GROUP)
    unit, min_unit = _finest_units(errors, groups, size, trials[0, 0], grid)
    for group in range(groups):
        first = group * size
        # `free` is where each weight would go if the ones before it in its group were not rounded.
        for j in range(size):
            aims[first + j] = _carried(aims[first + j], carry[first + j], errors, first)
            free[j] = _carried(aims[first + j], carry[first + j, first:], free_errors, j)
            free_errors[j] = errors[first + j] - free[j]
        step, least = _best_grid(free, costs[first:], size, (unit, min_unit), group == 0, trials, grid)
        if group == 0:
            unit, min_unit = _unit_for(step, unit, grid), _unit_for(-least, min_unit, grid)
        scale, minimum = _scale_for(step, unit, grid), _scale_for(-least, min_unit, grid)
        own_group = order[first] // size
        numbers[columns + own_group] = to_ints(scale + grid[SCALE_ZERO])
        numbers[columns + groups + own_group] = to_ints(minimum)

        step, least = unit * scale, -min_unit * minimum if grid[IS_AFFINE] else floats(0)
        inverse = reciprocal(step)
        for j in range(size):
            aim = _carried(aims[first + j], carry[first + j, first:], errors + first, j)
            value = _nearest((aim - least) * inverse, grid)
            errors[first + j] -= multiply_add(value, step, least)
            numbers[order[first + j]] = _level_of(value, grid)
    numbers[columns + 2 * groups] = to_half(unit)
    numbers[columns + 2 * groups + 1] = to_half(min_unit if groups > 1 else -min_unit)


def _round_block(
    errors_at: int, aims_at: int, words_at: int, carry_at: Any, costs_at: Any, trials_at: Any, grid_at: Any,
    order_at: Any, sources_at: Any, columns: int, groups: int, trial_count: int, bits: int, rows: int,
) -> None:  # fmt: skip
    carry, costs = numba.carray(carry_at, (columns, columns)), numba.carray(costs_at, columns)
    trials, given = numba.carray(trials_at, (trial_count, 2)), numba.carray(grid_at, 8)
    order, sources = numba.carray(order_at, columns), numba.carray(sources_at, bits)
    grid = (given[0], given[1], given[2], given[3], given[4], given[5], given[6], given[7])
    errors, aims, numbers = float_span(MOST_COLUMNS), float_span(MOST_COLUMNS), int_span(MOST_NUMBERS)
    for top in range(0, rows, LANES):
        for column in range(columns):
            offset = 4 * (column * rows + top)
            errors[column] = from_bits(load_vector(errors_at + offset))
            aims[column] = errors[column] + from_bits(load_vector(aims_at + offset))
        _round_rows(errors, aims, carry, costs, order, groups, trials, grid, numbers)
        for column in range(columns):
            store_vector(errors_at + 4 * (column * rows + top), bits_of(errors[column]))
        for start in range(0, bits, 32):
            word = ints(0)
            for bit in range(min(32, bits - start)):
                source = sources[start + bit]
                word |= (numbers[source >> 5] >> (source & 31) & 1) << bit
            store_vector(words_at + 4 * (start // 32 * rows + top), word)


_FLOATS, _INTS = types.CPointer(types.float32), types.CPointer(types.int32)
_SIGNATURE = types.void(*[types.intp] * 3, *[_FLOATS] * 4, _INTS, _INTS, *[types.intp] * 5)


@cache
def kernel() -> Any:
    with COMPILING:
        return compiled(_round_block, _SIGNATURE).ctypes


def round_block(
    layout: BlockLayout,
    errors: NDArray[np.float32],
    carried: NDArray[np.float32],
    carry: NDArray[np.float32],
    costs: NDArray[np.float32],
    order: NDArray[np.intp],
    trials: NDArray[np.float32],
) -> Bytes:
    """The bytes of one block in each row. `errors` come as the weights, and become what the blocks miss.

    They have a column to a row, in `order`, and whole `LANES` of rows. `carried` is what each weight makes
    up for from earlier blocks. Column j makes up for `carry[j, i]` of i's error, and a miss costs `costs[j]`.
    """
    (columns, rows), bits = errors.shape, len(layout.bit_sources)
    words = np.empty((-(-bits // 32), rows), "<i4")
    is_uneven = not isinstance(layout.values, range)
    grid = [layout.values[0], layout.values[-1], layout.level_zero, *layout.scale_range, layout.scale_zero]
    tables: list[NDArray[Any]] = [
        np.ascontiguousarray(each, np.float32)
        for each in (carry, costs, trials, [*grid, layout.affine, is_uneven])
    ]
    tables += [order.astype(np.int32), layout.bit_sources]
    pointers = [each.ctypes.data_as(kind) for each, kind in zip(tables, kernel().argtypes[3:], strict=False)]
    addresses = errors.ctypes.data, carried.ctypes.data, words.ctypes.data
    kernel()(*addresses, *pointers, columns, layout.groups, len(trials), bits, rows)
    return np.ascontiguousarray(words.T).view(np.uint8)[:, : bits // 8]


@cache
def searches(layout: BlockLayout, thorough: bool) -> list[NDArray[np.float32]]:
    """The `trials` of each attempt at a block. They differ in the units that they give."""
    if not thorough:
        return [_trials(layout, AFFINE_OVERHANGS, SHIFTS)]
    attempts = []
    for reach in THOROUGH_REACHES if layout.groups > 1 else THOROUGH_REACHES[:1]:
        trials = _trials(layout, THOROUGH_OVERHANGS, THOROUGH_SHIFTS)
        trials[0] *= reach
        attempts.append(trials)
    return attempts


def _trials(
    layout: BlockLayout, affine_overhangs: Iterable[float], shifts: Collection[float]
) -> NDArray[np.float32]:
    """For each, the value that the span becomes, and the value at its middle. The first sets the units."""
    lowest, highest = layout.values[0], layout.values[-1]
    if layout.affine:
        pairs = [(float(highest), highest / 2)]
        for overhang in affine_overhangs:
            pairs += [(highest + overhang, highest / 2 + shift) for shift in shifts]
        return np.array(pairs, np.float32)
    # These grids reach further below zero than above, so a negative step gives another grid.
    low_gap, high_gap = layout.values[1] - lowest, highest - layout.values[-2]
    pairs = [(lowest - UNIT_OVERHANG * low_gap, 0)]
    for overhang in OVERHANGS:
        pairs += [(lowest - overhang * low_gap, 0), (highest + overhang * high_gap, 0)]
    return np.array(pairs, np.float32)

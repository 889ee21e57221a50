"""IQ4_NL and IQ4_XS: groups of 32 weights on a fixed, uneven grid of 16 values.

A group's scale is the best of 16 trials. One puts the extreme weight at the grid's upper end; the others
put it within 7 of the lower end. Those 15 differ by under 12%, and neighbouring midpoints of the grid by
over 23%, so across them a weight takes two values at most. Finding that pair once saves most of the work.
"""

import numpy as np

from .arithmetic import GROUP_EPSILON, extreme, level, put_bits, put_half, reciprocal, sum_of_squares
from .lanes import Floats, Span, float_span, floats, int_span, ints, routine, to_floats, where
from .searches import weigh

GROUP, GROUPS, SUPER_BLOCK = 32, 8, 256
GRID = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.float32)
MIDPOINTS = (GRID[:-1] + GRID[1:]) / 2
LOWER_END, REACH = -127, 7

# Byte offsets in an IQ4_XS block, after its F16.
HIGH_SCALES, LOW_SCALES, LEVELS = 2, 4, 8


@routine
def on_grid(place: Floats) -> Floats:
    value = floats(GRID[15])
    for k in range(14, -1, -1):
        value = where(place < MIDPOINTS[k], GRID[k], value)
    return value


@routine
def _put_group(block: Span, x: Span, scale: Floats) -> None:
    inverse, levels = reciprocal(scale), int_span(GROUP)
    for i in range(GROUP):
        place, index = inverse * x[i], ints(15)
        for k in range(15):
            index -= where(place < MIDPOINTS[k], ints(1), 0)
        levels[i] = index
    put_bits(block, levels, GROUP, 16, 4, 0)


@routine
def _fit(x: Span, weights: Span) -> Floats:
    peak = extreme(x, GROUP)
    inverse, sum_xq, sum_qq = 1 / (-peak / LOWER_END), floats(0), floats(0)
    widest, narrowest = (LOWER_END - REACH) / peak, (LOWER_END + REACH) / peak
    below, above, midpoints = float_span(GROUP), float_span(GROUP), float_span(GROUP)
    for i in range(GROUP):
        value = on_grid(inverse * x[i])
        sum_xq += weights[i] * value * x[i]
        sum_qq += weights[i] * value * value
        one, other = on_grid(widest * x[i]), on_grid(narrowest * x[i])
        below[i], above[i] = where(one < other, one, other), where(one < other, other, one)
        midpoints[i] = (one + other) * 0.5
    scale = where(sum_qq > 0, sum_xq / sum_qq, 0)
    best = scale * sum_xq
    for end in range(LOWER_END - REACH, LOWER_END + REACH + 1):
        inverse, sum_xq, sum_qq = end / peak, floats(0), floats(0)
        for i in range(GROUP):
            value = where(inverse * x[i] < midpoints[i], below[i], above[i])
            sum_xq += weights[i] * value * x[i]
            sum_qq += weights[i] * value * value
        better = (sum_qq > 0) & (sum_xq * sum_xq > best * sum_qq)
        scale = where(better, sum_xq / sum_qq, scale)
        best = where(better, scale * sum_xq, best)
    return where(abs(peak) < GROUP_EPSILON, 0, scale)


@routine
def _quantize(x: Span, importance: Span, weighted: bool, count: int, block: Span) -> None:
    weights, scales, codes = float_span(SUPER_BLOCK), float_span(GROUPS), int_span(GROUPS)
    if weighted:
        weigh(x, importance, sum_of_squares(x, count) * (2 / count), count, weights)
    else:
        for i in range(count):
            weights[i] = x[i] * x[i]
    for j in range(count // GROUP):
        scales[j] = _fit(x + GROUP * j, weights + GROUP * j)
    if count == GROUP:
        put_half(block, scales[0])
        _put_group(block + 2, x, scales[0])
        return
    unit = -extreme(scales, GROUPS) / 32
    put_half(block, unit)
    for j in range(GROUPS):
        code = level(reciprocal(unit) * scales[j], -32, 31)
        codes[j] = code + 32
        _put_group(block + LEVELS + GROUP // 2 * j, x + GROUP * j, unit * to_floats(code))
    put_bits(block + HIGH_SCALES, codes, GROUPS, 1, 2, 4)
    put_bits(block + LOW_SCALES, codes, GROUPS, 1, 4, 0)


def iq4_nl(x: Span, importance: Span, block: Span) -> None:
    _quantize(x, importance, False, GROUP, block)


def iq4_nl_weighted(x: Span, importance: Span, block: Span) -> None:
    _quantize(x, importance, True, GROUP, block)


def iq4_xs(x: Span, importance: Span, block: Span) -> None:
    _quantize(x, importance, False, SUPER_BLOCK, block)


def iq4_xs_weighted(x: Span, importance: Span, block: Span) -> None:
    _quantize(x, importance, True, SUPER_BLOCK, block)

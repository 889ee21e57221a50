"""Q8_0, Q4_0, Q4_1, Q5_0 and Q5_1: blocks of 32 weights under one F16 scale; the `_1` types add a minimum.

Without importance values there is no search: the scale comes from the block's extremes. With them, ggml
weighs each error by the variance of the whole row, which these kernels find after their importance values.
"""

from .arithmetic import at_least, at_most, extreme, put_bits, put_half, reciprocal, truncated
from .lanes import Span, float_span, floats, int_span, routine, where
from .searches import WEIGHTED_GRIDS, fit_affine, fit_symmetric, weigh

BLOCK = 32
ROW_VARIANCE = BLOCK
# Adding the float just under a half, then truncating, rounds halves away from zero as C's roundf does.
UNDER_HALF = 0.5 - 2.0**-25


@routine
def _put_levels(block: Span, levels: Span, bits: int) -> None:
    if bits == 5:
        put_bits(block, levels, BLOCK, 1, 1, 4)
    put_bits(block + (4 if bits == 5 else 0), levels, BLOCK, 16, 4, 0)


@routine
def _symmetric(x: Span, bits: int, block: Span) -> None:
    half, levels = 1 << bits - 1, int_span(BLOCK)
    scale = extreme(x, BLOCK) / -half
    inverse = reciprocal(scale)
    for i in range(BLOCK):
        rounded = truncated(x[i] * inverse + (half + 0.5))
        levels[i] = where(rounded < 2 * half, rounded, 2 * half - 1)
    put_half(block, scale)
    _put_levels(block + 2, levels, bits)


@routine
def _affine(x: Span, bits: int, block: Span) -> None:
    low, high, levels = x[0], x[0], int_span(BLOCK)
    for i in range(BLOCK):
        low, high = at_most(x[i], low), at_least(x[i], high)
    scale = (high - low) / ((1 << bits) - 1)
    inverse = reciprocal(scale)
    for i in range(BLOCK):
        levels[i] = truncated((x[i] - low) * inverse + 0.5)
    put_half(block, scale)
    put_half(block + 2, low)
    _put_levels(block + 4, levels, bits)


@routine
def _symmetric_weighted(x: Span, importance: Span, bits: int, block: Span) -> None:
    weights, levels = float_span(BLOCK), int_span(BLOCK)
    weigh(x, importance, importance[ROW_VARIANCE], BLOCK, weights)
    put_half(block, fit_symmetric(x, weights, BLOCK, 1 << bits - 1, True, levels))
    _put_levels(block + 2, levels, bits)


@routine
def _affine_weighted(x: Span, importance: Span, bits: int, block: Span) -> None:
    weights, levels = float_span(BLOCK), int_span(BLOCK)
    weigh(x, importance, importance[ROW_VARIANCE], BLOCK, weights)
    scale, offset = fit_affine(x, weights, BLOCK, (1 << bits) - 1, WEIGHTED_GRIDS, True, True, levels)
    put_half(block, scale)
    put_half(block + 2, offset)
    _put_levels(block + 4, levels, bits)


def q8_0(x: Span, importance: Span, block: Span) -> None:
    peak = floats(0)
    for i in range(BLOCK):
        peak = at_least(abs(x[i]), peak)
    inverse = reciprocal(peak / 127)
    put_half(block, peak / 127)
    for i in range(BLOCK):
        block[2 + i] = truncated(x[i] * inverse + where(x[i] < 0, floats(-UNDER_HALF), UNDER_HALF))


def q4_0(x: Span, importance: Span, block: Span) -> None:
    _symmetric(x, 4, block)


def q5_0(x: Span, importance: Span, block: Span) -> None:
    _symmetric(x, 5, block)


def q4_1(x: Span, importance: Span, block: Span) -> None:
    _affine(x, 4, block)


def q5_1(x: Span, importance: Span, block: Span) -> None:
    _affine(x, 5, block)


def q4_0_weighted(x: Span, importance: Span, block: Span) -> None:
    _symmetric_weighted(x, importance, 4, block)


def q5_0_weighted(x: Span, importance: Span, block: Span) -> None:
    _symmetric_weighted(x, importance, 5, block)


def q4_1_weighted(x: Span, importance: Span, block: Span) -> None:
    _affine_weighted(x, importance, 4, block)


def q5_1_weighted(x: Span, importance: Span, block: Span) -> None:
    _affine_weighted(x, importance, 5, block)

"""Q2_K, Q4_K and Q5_K: super-blocks whose groups each have a scale and a minimum.

Each group is fitted alone. The scales and the minimums are then quantized themselves, under one F16 each,
and the weights are rounded again to what was stored. A group whose stored scale is zero keeps its levels.
"""

from .arithmetic import largest, level, nearest, put_bits, put_half, sum_of_squares
from .lanes import Floats, Span, float_span, floats, int_span, routine, sqrt, to_floats, where
from .searches import LARGEST_GROUP, WEIGHTED_GRIDS, fit_affine, fit_scales, weigh

SUPER_BLOCK = 256
MOST_GROUPS = 16
MOST_CODES = 2 * MOST_GROUPS
Q4_K_GRIDS = (-1.0, 0.1, 21)
Q2_K_GRIDS = Q5_K_GRIDS = (-0.5, 0.1, 16)

# Byte offsets in a block. `SUPER` is the two F16 values.
Q2_K_SCALES, Q2_K_LEVELS, Q2_K_SUPER = 0, 16, 80
Q4_K_SCALES, Q4_K_LEVELS = 4, 16
Q5_K_HIGH_BITS, Q5_K_LEVELS = 16, 48


@routine
def _spread_evenly(values: Span, count: int, top: int, codes: Span) -> Floats:
    peak = largest(values, count)
    inverse = top / peak
    for j in range(count):
        codes[j] = where(peak > 0, nearest(inverse * values[j]) & 0xFF, 0)
    return peak / top


@routine
def _fit_plain(
    x: Span, size: int, top: int, grids: tuple[float, float, int], code_top: int, levels: Span, codes: Span
) -> tuple[Floats, Floats]:
    """Fills `codes` with each group's scale, then each group's minimum, and returns the units of both."""
    groups, fitted, weights = SUPER_BLOCK // size, float_span(MOST_CODES), float_span(LARGEST_GROUP)
    wide = size == LARGEST_GROUP  # Q2_K has narrow groups, and minimizes the absolute error.
    for j in range(groups):
        group = x + size * j
        typical = sqrt(sum_of_squares(group, size) / size) if wide else floats(0)
        for i in range(size):
            weights[i] = typical + abs(group[i])
        scale, offset = fit_affine(group, weights, size, top, grids, wide, False, levels + size * j)
        fitted[j], fitted[groups + j] = scale, -offset
    scale_unit = _spread_evenly(fitted, groups, code_top, codes)
    return scale_unit, _spread_evenly(fitted + groups, groups, code_top, codes + groups)


@routine
def _fit_weighted(
    x: Span, importance: Span, size: int, top: int, code_top: int, levels: Span, codes: Span
) -> tuple[Floats, Floats]:
    groups, fitted, weights = SUPER_BLOCK // size, float_span(MOST_CODES), float_span(LARGEST_GROUP)
    variance = (2 if size == LARGEST_GROUP else 1) * sum_of_squares(x, SUPER_BLOCK) / SUPER_BLOCK
    totals = float_span(MOST_GROUPS)
    for j in range(groups):
        group = x + size * j
        totals[j] = weigh(group, importance + size * j, variance, size, weights)
        scale, offset = fit_affine(group, weights, size, top, WEIGHTED_GRIDS, True, True, levels + size * j)
        fitted[j], fitted[groups + j] = scale, -offset
    scale_unit = fit_scales(fitted, totals, groups, code_top, codes)
    return scale_unit, fit_scales(fitted + groups, totals, groups, code_top, codes + groups)


@routine
def _round_again(
    x: Span, size: int, top: int, units: tuple[Floats, Floats], codes: Span, levels: Span
) -> None:
    groups = SUPER_BLOCK // size
    for j in range(groups):
        scale, minimum = units[0] * to_floats(codes[j]), units[1] * to_floats(codes[groups + j])
        for i in range(size * j, size * (j + 1)):
            levels[i] = where(scale == 0, levels[i], level((x[i] + minimum) / scale, 0, top))


@routine
def _put_q2_k(x: Span, units: tuple[Floats, Floats], codes: Span, levels: Span, block: Span) -> None:
    for j in range(16):
        # A code that is out of range spills into its neighbour, and ggml rounds to what it reads back.
        byte = block[Q2_K_SCALES + j] = (codes[j] | codes[16 + j] << 4) & 0xFF
        codes[j], codes[16 + j] = byte & 0xF, byte >> 4
    stored = put_half(block + Q2_K_SUPER, units[0]), put_half(block + Q2_K_SUPER + 2, units[1])
    _round_again(x, 16, 3, stored, codes, levels)
    put_bits(block + Q2_K_LEVELS, levels, SUPER_BLOCK, 32, 2, 0)


@routine
def _put_wide(
    x: Span, top: int, units: tuple[Floats, Floats], codes: Span, cap: int, levels: Span, block: Span
) -> None:
    """Q4_K or Q5_K. Four groups' 6-bit codes have a byte each, and lend its top to the other four's."""
    for j in range(16):
        codes[j] = where(codes[j] < cap, codes[j], cap)
    packed = block + Q4_K_SCALES
    for j in range(4):
        packed[8 + j] = codes[4 + j] & 0xF | codes[12 + j] << 4
        for kind in range(2):
            first, last = 8 * kind + j, 8 * kind + 4 + j
            byte = packed[4 * kind + j] = (codes[first] | codes[last] >> 4 << 6) & 0xFF
            codes[first], codes[last] = byte & 63, codes[last] & 0xF | byte >> 6 << 4
    _round_again(x, 32, top, (put_half(block, units[0]), put_half(block + 2, units[1])), codes, levels)
    put_bits(block + (Q4_K_LEVELS if top == 15 else Q5_K_LEVELS), levels, SUPER_BLOCK, 32, 4, 0)
    if top == 31:
        put_bits(block + Q5_K_HIGH_BITS, levels, SUPER_BLOCK, 32, 1, 4)


def q2_k(x: Span, importance: Span, block: Span) -> None:
    levels, codes = int_span(SUPER_BLOCK), int_span(MOST_CODES)
    _put_q2_k(x, _fit_plain(x, 16, 3, Q2_K_GRIDS, 15, levels, codes), codes, levels, block)


def q2_k_weighted(x: Span, importance: Span, block: Span) -> None:
    levels, codes = int_span(SUPER_BLOCK), int_span(MOST_CODES)
    _put_q2_k(x, _fit_weighted(x, importance, 16, 3, 15, levels, codes), codes, levels, block)


def q4_k(x: Span, importance: Span, block: Span) -> None:
    levels, codes = int_span(SUPER_BLOCK), int_span(MOST_CODES)
    _put_wide(x, 15, _fit_plain(x, 32, 15, Q4_K_GRIDS, 63, levels, codes), codes, 63, levels, block)


def q4_k_weighted(x: Span, importance: Span, block: Span) -> None:
    levels, codes = int_span(SUPER_BLOCK), int_span(MOST_CODES)
    # Alone among the four, ggml's version lets a code that has wrapped around stay above 63.
    _put_wide(x, 15, _fit_weighted(x, importance, 32, 15, 63, levels, codes), codes, 255, levels, block)


def q5_k(x: Span, importance: Span, block: Span) -> None:
    levels, codes = int_span(SUPER_BLOCK), int_span(MOST_CODES)
    _put_wide(x, 31, _fit_plain(x, 32, 31, Q5_K_GRIDS, 63, levels, codes), codes, 63, levels, block)


def q5_k_weighted(x: Span, importance: Span, block: Span) -> None:
    levels, codes = int_span(SUPER_BLOCK), int_span(MOST_CODES)
    _put_wide(x, 31, _fit_weighted(x, importance, 32, 31, 63, levels, codes), codes, 63, levels, block)

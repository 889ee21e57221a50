"""Q3_K and Q6_K: super-blocks of 16 groups, each with a signed scale and no minimum.

Each group is fitted alone. The scales are then quantized themselves, under one F16, and the weights are
rounded again to what was stored. A group whose stored scale is zero keeps its levels.
"""

from .arithmetic import (
    GROUP_EPSILON,
    extreme,
    level,
    nearest,
    put_bits,
    put_half,
    signed_byte,
    sum_of_squares,
)
from .lanes import Floats, Span, float_span, int_span, routine, to_floats, where
from .searches import fit_greedy, fit_symmetric, weigh

SUPER_BLOCK = 256
GROUP = GROUPS = 16

# Byte offsets in a block. `SUPER` is the F16.
Q3_K_LEVELS, Q3_K_SCALES, Q3_K_HIGH_SCALES, Q3_K_SUPER = 32, 96, 104, 108
Q6_K_HIGH_BITS, Q6_K_SCALES, Q6_K_SUPER, Q6_K_BYTES = 128, 192, 208, 210


@routine
def _round_again(x: Span, scale: Floats, half: int, levels: Span) -> None:
    for i in range(GROUP):
        levels[i] = where(scale == 0, levels[i], level(x[i] / scale, -half, half - 1) + half)


@routine
def _put_q3_k(x: Span, unit: Floats, codes: Span, levels: Span, block: Span) -> None:
    put_bits(block + Q3_K_SCALES, codes, GROUPS, 8, 4, 0)
    put_bits(block + Q3_K_HIGH_SCALES, codes, GROUPS, 4, 2, 4)
    stored = put_half(block + Q3_K_SUPER, unit)
    for j in range(GROUPS):
        _round_again(x + GROUP * j, stored * to_floats(codes[j] - 32), 4, levels + GROUP * j)
    put_bits(block, levels, SUPER_BLOCK, 32, 1, 2)
    put_bits(block + Q3_K_LEVELS, levels, SUPER_BLOCK, 32, 2, 0)


def q3_k(x: Span, importance: Span, block: Span) -> None:
    levels, scales, codes = int_span(SUPER_BLOCK), float_span(GROUPS), int_span(GROUPS)
    for j in range(GROUPS):
        scales[j] = fit_greedy(x + GROUP * j, GROUP, 4, levels + GROUP * j)
    peak = extreme(scales, GROUPS)
    inverse = -32 / peak
    for j in range(GROUPS):
        code = to_floats(signed_byte(nearest(inverse * scales[j])))
        codes[j] = where(peak != 0, level(code, -32, 31) + 32, 0)
    _put_q3_k(x, where(peak != 0, 1 / inverse, 0), codes, levels, block)


def q3_k_weighted(x: Span, importance: Span, block: Span) -> None:
    levels, scales, codes = int_span(SUPER_BLOCK), float_span(GROUPS), int_span(GROUPS)
    weights, totals = float_span(GROUP), float_span(GROUPS)
    variance = 2 * sum_of_squares(x, SUPER_BLOCK) / SUPER_BLOCK
    for j in range(GROUPS):
        totals[j] = weigh(x + GROUP * j, importance + GROUP * j, variance, GROUP, weights)
        scales[j] = fit_symmetric(x + GROUP * j, weights, GROUP, 4, True, levels + GROUP * j)
    _put_q3_k(x, fit_symmetric(scales, totals, GROUPS, 32, False, codes), codes, levels, block)


@routine
def _q6_k(x: Span, weights: Span, block: Span) -> None:
    levels, scales = int_span(SUPER_BLOCK), float_span(GROUPS)
    for j in range(GROUPS):
        scales[j] = fit_symmetric(x + GROUP * j, weights + GROUP * j, GROUP, 32, True, levels + GROUP * j)
    peak = extreme(scales, GROUPS)
    inverse = -128 / peak
    stored = put_half(block + Q6_K_SUPER, 1 / inverse)
    for j in range(GROUPS):
        code = nearest(inverse * scales[j])
        code = block[Q6_K_SCALES + j] = signed_byte(where(code < 127, code, 127))
        _round_again(x + GROUP * j, stored * to_floats(code), 32, levels + GROUP * j)
    put_bits(block, levels, SUPER_BLOCK, 64, 4, 0)
    put_bits(block + Q6_K_HIGH_BITS, levels, SUPER_BLOCK, 32, 2, 4)
    for i in range(Q6_K_BYTES):
        block[i] = where(abs(peak) < GROUP_EPSILON, 0, block[i])


def q6_k(x: Span, importance: Span, block: Span) -> None:
    weights = float_span(SUPER_BLOCK)
    for i in range(SUPER_BLOCK):
        weights[i] = x[i] * x[i]
    _q6_k(x, weights, block)


def q6_k_weighted(x: Span, importance: Span, block: Span) -> None:
    _q6_k(x, importance, block)

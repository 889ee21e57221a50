"""IQ2 and IQ3: the magnitudes of 8 or 4 weights are a point on a grid, and their signs are stored apart.

A group of 16 or 32 weights tries scales that put its largest magnitude near the top level. For each, the
weights are rounded to a pattern, which is replaced by a neighbour if it is off the grid. The trial that
explains most gets its scale fitted by least squares, and is rounded once more with that.
"""

from .arithmetic import GROUP_EPSILON, at_least, extreme, largest, level, put_bits, put_half, sum_of_squares
from .following import KNOWN, PAIR, SCRATCH, TERMS, follow_points, start_following
from .lanes import Floats, Ints, Span, any_lane, float_span, floats, int_span, ints, routine, sqrt, where
from .neighbours import LOWEST_POINT, NO_OFFSET, coordinate, index_of, level_bits, nearest_points
from .searches import LARGEST_GROUP, fit_scales, weigh_block
from .single_lanes import look_up

SUPER_BLOCK, SIGNS_PER_BYTE, MOST_POINTS, MOST_GROUPS = 256, 8, 64, 16
COARSE_EPSILON, SMALLEST_FLOAT = 1e-8, 1e-45
# A weight whose sign is wrong may be larger than the peak, and is tame up to this many times that.
TAME_RATIO = 1e5
PAIRS = 4
ALL_TERMS = PAIRS * TERMS + SCRATCH
# Which points are rounded again with the fitted scale.
REFIT_OFF_GRID, REFIT_ALL_IF_ANY_OFF_GRID, REFIT_ALL = range(3)


@routine
def _split_signs(x: Span, weights: Span, even: bool, magnitudes: Span) -> Ints:
    """The signs of 8 weights. If only an `even` number can be stored, the least important may be wrong."""
    signs, odd = ints(0), ints(0)
    for i in range(SIGNS_PER_BYTE):
        negative = where(x[i] < 0, ints(1), 0)
        magnitudes[i] = where(x[i] < 0, -x[i], x[i])
        signs, odd = signs | negative << i, (odd + negative) & 1
    if not even:
        return signs
    least, cheapest = weights[0] * x[0] * x[0], ints(0)
    for i in range(1, SIGNS_PER_BYTE):
        cost = weights[i] * x[i] * x[i]
        least, cheapest = where(cost < least, cost, least), where(cost < least, i, cheapest)
    for i in range(SIGNS_PER_BYTE):
        flipped = (odd == 1) & (cheapest == i)
        magnitudes[i] = where(flipped, -magnitudes[i], magnitudes[i])
        signs = where(flipped, signs + where(x[i] < 0, ints(-1 << i), 1 << i), signs)
    return signs


@routine
def _entries(book: int, x: Span, axes: int, inverse: Floats, tame: bool) -> Ints:
    """For `tame` values ggml's rounding cannot wrap around, so two comparisons tell three levels apart."""
    pattern = ints(0)
    if tame and axes == 8:
        for axis in range(axes - 1, -1, -1):
            place = inverse * x[axis]
            pattern = (pattern << 2) + where(place > 2, ints(1), 0) + where(place < 4, 0, ints(1))
    else:
        for axis in range(axes):
            pattern |= (
                level(0.5 * (inverse * x[axis] - 1), 0, 2 if axes == 8 else 7) << level_bits(axes) * axis
            )
    return look_up(book, pattern)


@routine
def _sums(x: Span, weights: Span, points: Span, count: int, axes: int) -> tuple[Floats, Floats]:
    sum_xq = sum_qq = floats(0)
    for k in range(count // axes):
        for axis in range(axes):
            i, value = k * axes + axis, coordinate(points[k], axis)
            sum_xq += weights[i] * x[i] * value
            sum_qq += weights[i] * value * value
    return sum_xq, sum_qq


@routine
def _fit(
    book: int,
    x: Span,
    weights: Span,
    count: int,
    axes: int,
    peak: Floats,
    scale: Floats,
    reach: int,
    refit: int,
    points: Span,
) -> Floats:
    """The group's scale, which stays `scale` if no trial explains anything.

    `reach` trials lie on each side.
    """
    top, step = (5, 0.1) if axes == 8 else (15, 0.2)
    roots, terms, known, tried = float_span(LARGEST_GROUP), float_span(ALL_TERMS), int_span(16), int_span(8)
    for i in range(count):
        roots[i] = sqrt(weights[i])
    for pair in range(count // axes // PAIR):
        at = PAIR * axes * pair
        start_following(x + at, roots + at, axes, 1.25 * peak, terms + TERMS * pair, known + KNOWN * pair)
    for k in range(count // axes):
        points[k] = ints(LOWEST_POINT)

    off_grid = ints(-1 if refit == REFIT_ALL_IF_ANY_OFF_GRID else 0)
    best, tame = floats(0), not any_lane(~(abs(extreme(x, count)) / peak < TAME_RATIO) & (peak > 0))
    for trial in range(-reach, reach + 1):
        inverse, tried_off_grid = (top + floats(step) * trial) / peak, ints(0)
        for k in range(count // axes):
            tried[k] = _entries(book, x + k * axes, axes, inverse, tame)
            tried_off_grid |= where(tried[k] < 0, ints(1 << k), 0)
        for pair in range(count // axes // PAIR):
            at, own_terms, own_known = PAIR * axes * pair, terms + TERMS * pair, known + KNOWN * pair
            scratch = terms + PAIRS * TERMS
            follow_points(
                book,
                tried + PAIR * pair,
                x + at,
                roots + at,
                axes,
                inverse,
                1 / inverse,
                own_terms,
                own_known,
                scratch,
            )
        sum_xq, sum_qq = _sums(x, weights, tried, count, axes)
        better = (sum_qq > 0) & (sum_xq * sum_xq > best * sum_qq)
        scale, off_grid = where(better, sum_xq / sum_qq, scale), where(better, tried_off_grid, off_grid)
        best = where(better, scale * sum_xq, best)
        for k in range(count // axes):
            points[k] = where(better, tried[k], points[k])

    if refit != REFIT_OFF_GRID:
        off_grid = ints(-1) if refit == REFIT_ALL else where(off_grid != 0, ints(-1), 0)
    off_grid = where(scale > 0, off_grid, 0)
    for k in range(count // axes):
        at = k * axes
        entries = where(off_grid >> k & 1 == 1, _entries(book, x + at, axes, 1 / scale, False), points[k])
        points[k] = nearest_points(book, entries, x + at, roots + at, axes, scale, floats(NO_OFFSET))
    sum_xq, sum_qq = _sums(x, weights, points, count, axes)
    return where((off_grid != 0) & (sum_qq > 0), sum_xq / sum_qq, scale)


@routine
def _quantize(
    book: int,
    x: Span,
    weights: Span,
    count: int,
    axes: int,
    even: bool,
    epsilon: float,
    reach: int,
    refit: int,
    indices: Span,
    signs: Span,
    codes: Span,
) -> Floats:
    """Fill in each point's index, each byte of signs and each group's scale code. Returns the codes' unit."""
    magnitudes, scales = float_span(LARGEST_GROUP), float_span(MOST_GROUPS)
    points, unused, largest_scale = int_span(8), int_span(LARGEST_GROUP), floats(0)
    for group in range(SUPER_BLOCK // count):
        first = group * count
        own_weights, own_signs = weights + first, signs + first // SIGNS_PER_BYTE
        for k in range(count // SIGNS_PER_BYTE):
            at = k * SIGNS_PER_BYTE
            own_signs[k] = _split_signs(x + first + at, own_weights + at, even, magnitudes + at)
        peak = largest(magnitudes, count)
        empty, scale = peak < epsilon, peak / (5 if axes == 8 else 15)
        if refit == REFIT_ALL:  # IQ2_XXS does not go by the largest magnitude, but by a fit to even levels.
            scale = fit_scales(magnitudes, own_weights, count, 4, unused)
            peak = scale * 3
            empty |= ~(peak > 0)
        scale = _fit(book, magnitudes, own_weights, count, axes, peak, scale, reach, refit, points)

        for k in range(count // SIGNS_PER_BYTE):
            byte = where(scale < 0, 0xFF - own_signs[k], own_signs[k])
            own_signs[k] = where(empty, 0, byte & (0x7F if even else 0xFF))
        for k in range(count // axes):
            indices[first // axes + k] = where(empty, 0, index_of(book, points[k], axes))
        scales[group] = where(empty, 0, abs(scale))
        largest_scale = where(empty, largest_scale, at_least(largest_scale, scales[group]))

    unit = largest_scale / 31
    for group in range(SUPER_BLOCK // count):
        codes[group] = level(0.5 * (1 / unit * scales[group] - 1), 0, 15)
    if even:  # Then ggml clears the whole block.
        for k in range(SUPER_BLOCK // axes):
            indices[k] = where(largest_scale == 0, 0, indices[k])
        for k in range(SUPER_BLOCK // SIGNS_PER_BYTE):
            signs[k] = where(largest_scale == 0, 0, signs[k])
    return unit


@routine
def _put_signs_and_code(block: Span, signs: Span, code: Ints) -> None:
    word = signs[0] | signs[1] << 7 | signs[2] << 14 | signs[3] << 21 | code << 28
    for byte in range(4):
        block[byte] = word >> 8 * byte


@routine
def _iq2_s(book: int, x: Span, weights: Span, block: Span) -> None:
    indices, codes = int_span(MOST_POINTS), int_span(MOST_GROUPS)
    unit = _quantize(
        book, x, weights, 16, 8, False, COARSE_EPSILON, 9, REFIT_OFF_GRID, indices, block + 34, codes
    )
    put_half(block, unit * 0.9875)
    put_bits(block + 2, indices, 32, 1, 8, 0)
    put_bits(block + 66, indices, 32, 1, 2, 8)
    put_bits(block + 74, codes, 16, 1, 4, 0)


@routine
def _iq3_xxs(book: int, x: Span, weights: Span, block: Span) -> None:
    signs, codes = int_span(32), int_span(MOST_GROUPS)
    unit = _quantize(
        book, x, weights, 32, 4, True, COARSE_EPSILON, 15, REFIT_OFF_GRID, block + 2, signs, codes
    )
    put_half(block, unit * 1.0125)
    for group in range(8):
        _put_signs_and_code(block + 66 + 4 * group, signs + 4 * group, codes[group])


@routine
def _iq3_s(book: int, x: Span, weights: Span, block: Span) -> None:
    indices, codes = int_span(MOST_POINTS), int_span(MOST_GROUPS)
    refit = REFIT_ALL_IF_ANY_OFF_GRID
    unit = _quantize(book, x, weights, 32, 4, False, SMALLEST_FLOAT, 9, refit, indices, block + 74, codes)
    put_half(block, unit * 1.033)
    put_bits(block + 2, indices, 64, 1, 8, 0)
    put_bits(block + 66, indices, 64, 1, 1, 8)
    put_bits(block + 106, codes, 8, 1, 4, 0)


def iq2_xxs_weighted(x: Span, importance: Span, block: Span, book: int) -> None:
    weights, indices, signs, codes = (
        float_span(SUPER_BLOCK),
        int_span(32),
        int_span(32),
        int_span(MOST_GROUPS),
    )
    weigh_block(x, importance, True, 1, weights)
    put_half(
        block, _quantize(book, x, weights, 32, 8, True, GROUP_EPSILON, 6, REFIT_ALL, indices, signs, codes)
    )
    for group in range(8):
        put_bits(block + 2 + 8 * group, indices + 4 * group, 4, 1, 8, 0)
        _put_signs_and_code(block + 6 + 8 * group, signs + 4 * group, codes[group])


def iq2_xs_weighted(x: Span, importance: Span, block: Span, book: int) -> None:
    weights, indices, signs, codes = (
        float_span(SUPER_BLOCK),
        int_span(32),
        int_span(32),
        int_span(MOST_GROUPS),
    )
    weigh_block(x, importance, True, 1, weights)
    put_half(
        block,
        _quantize(book, x, weights, 16, 8, True, GROUP_EPSILON, 9, REFIT_OFF_GRID, indices, signs, codes),
    )
    for k in range(32):
        block[2 + 2 * k], block[3 + 2 * k] = indices[k], indices[k] >> 8 | signs[k] << 1
    put_bits(block + 66, codes, 16, 1, 4, 0)


def iq2_s(x: Span, importance: Span, block: Span, book: int) -> None:
    weights, variance = float_span(SUPER_BLOCK), 2 * sum_of_squares(x, SUPER_BLOCK) / SUPER_BLOCK
    for i in range(SUPER_BLOCK):
        weights[i] = 0.25 * variance + x[i] * x[i]
    _iq2_s(book, x, weights, block)


def iq2_s_weighted(x: Span, importance: Span, block: Span, book: int) -> None:
    weights = float_span(SUPER_BLOCK)
    weigh_block(x, importance, True, 2, weights)
    _iq2_s(book, x, weights, block)


def iq3_xxs(x: Span, importance: Span, block: Span, book: int) -> None:
    weights = float_span(SUPER_BLOCK)
    weigh_block(x, importance, False, 2, weights)
    _iq3_xxs(book, x, weights, block)


def iq3_xxs_weighted(x: Span, importance: Span, block: Span, book: int) -> None:
    weights = float_span(SUPER_BLOCK)
    weigh_block(x, importance, True, 2, weights)
    _iq3_xxs(book, x, weights, block)


def iq3_s(x: Span, importance: Span, block: Span, book: int) -> None:
    weights = float_span(SUPER_BLOCK)
    weigh_block(x, importance, False, 2, weights)
    _iq3_s(book, x, weights, block)


def iq3_s_weighted(x: Span, importance: Span, block: Span, book: int) -> None:
    weights = float_span(SUPER_BLOCK)
    weigh_block(x, importance, True, 2, weights)
    _iq3_s(book, x, weights, block)

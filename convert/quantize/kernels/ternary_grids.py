"""IQ1_S and IQ1_M: 8 weights are a point on a grid of -1, 0 and 1, which is shifted up or down by an eighth.

A group's weights are sorted, and every way to split them into three levels is tried with every shift. The
patterns of the best split that are off the grid are replaced by neighbours.
"""

from .arithmetic import at_least, extreme, level, put_bits, put_half
from .lanes import Floats, Ints, Span, float_span, floats, int_span, ints, routine, to_floats, where
from .neighbours import coordinate, index_of, nearest_points
from .searches import LARGEST_GROUP, weigh_block
from .single_lanes import look_up

SUPER_BLOCK, AXES, SHIFT = 256, 8, 0.125
S_GROUP, M_GROUP, S_EPSILON, M_EPSILON = 32, 16, 1e-12, 1e-7
SUMS = LARGEST_GROUP + 1
LARGEST_FLOAT = 3.4028234663852886e38
NO_SPLIT = -1


@routine
def _rank(x: Span, count: int, ranks: Span) -> None:
    """Equal weights keep their order, as they do in glibc's qsort."""
    for i in range(count):
        rank = ints(0)
        for j in range(i):
            rank += where(x[j] > x[i], 0, ints(1))
        for j in range(i + 1, count):
            rank += where(x[j] < x[i], ints(1), 0)
        ranks[i] = rank


@routine
def _running_sums(
    x: Span, weights: Span, ranks: Span, members: int, count: int, sums_x: Span, sums_w: Span
) -> None:
    """For each rank up to `count`, the sums over those of the first `members` weights that rank below it."""
    sums_x[0], sums_w[0] = floats(0), floats(0)
    for rank in range(count):
        value = weight = floats(0)
        for i in range(members):
            value, weight = where(ranks[i] == rank, x[i], value), where(ranks[i] == rank, weights[i], weight)
        sums_x[rank + 1], sums_w[rank + 1] = sums_x[rank] + weight * value, sums_w[rank] + weight


@routine
def _keep_better(
    sum_xq: Floats, sum_qq: Floats, split: int, best: tuple[Floats, Floats, Ints]
) -> tuple[Floats, Floats, Ints]:
    """`best` is a score, its scale and its split."""
    score, scale, kept = best
    better, fitted = (sum_qq > 0) & (sum_xq * sum_xq > score * sum_qq), sum_xq / sum_qq
    return where(better, fitted * sum_xq, score), where(better, fitted, scale), where(better, split, kept)


@routine
def _split(lower: int, upper: int, shifts: int) -> int:
    """The ranks at which the middle and the top level start, and a bit for each shift that is down."""
    return lower | upper << 8 | shifts << 16


@routine
def _best_split(x: Span, weights: Span, ranks: Span) -> tuple[Floats, Floats, Ints]:
    sums_x, sums_w = float_span(SUMS), float_span(SUMS)
    _running_sums(x, weights, ranks, S_GROUP, S_GROUP, sums_x, sums_w)
    best = floats(-LARGEST_FLOAT), floats(0), ints(NO_SPLIT)
    for lower in range(S_GROUP + 1):
        for upper in range(lower, S_GROUP + 1):
            for down in range(2):
                middle = -SHIFT if down else SHIFT
                low, high = middle - 1, middle + 1
                sum_xq = sums_x[lower] * low + (sums_x[upper] - sums_x[lower]) * middle
                sum_xq += (sums_x[S_GROUP] - sums_x[upper]) * high
                sum_qq = sums_w[lower] * low * low + (sums_w[upper] - sums_w[lower]) * middle * middle
                sum_qq += (sums_w[S_GROUP] - sums_w[upper]) * high * high
                best = _keep_better(sum_xq, sum_qq, _split(lower, upper, 15 * down), best)
    return best


@routine
def _half_sums(sums_x: Span, sums_w: Span, lower: int, upper: int, middle: float) -> tuple[Floats, Floats]:
    low, high = middle - 1, middle + 1
    sum_xq = sums_x[M_GROUP] * high - (sums_x[lower] + sums_x[upper])
    sum_qq = sums_w[M_GROUP] * high * high + sums_w[lower] * (low * low - middle * middle)
    return sum_xq, sum_qq + sums_w[upper] * (middle * middle - high * high)


@routine
def _best_split_of_halves(x: Span, weights: Span, ranks: Span) -> tuple[Floats, Floats, Ints]:
    """In IQ1_M each point has a shift of its own."""
    sums_x, sums_w = float_span(SUMS), float_span(SUMS)
    later_x, later_w = float_span(SUMS), float_span(SUMS)
    _running_sums(x, weights, ranks, AXES, M_GROUP, sums_x, sums_w)
    _running_sums(x + AXES, weights + AXES, ranks + AXES, AXES, M_GROUP, later_x, later_w)
    best = floats(-LARGEST_FLOAT), floats(0), ints(NO_SPLIT)
    for lower in range(M_GROUP + 1):
        for upper in range(lower, M_GROUP + 1):
            for first_down in range(2):
                first = _half_sums(sums_x, sums_w, lower, upper, -SHIFT if first_down else SHIFT)
                for later_down in range(2):
                    later = _half_sums(later_x, later_w, lower, upper, -SHIFT if later_down else SHIFT)
                    split = _split(lower, upper, first_down | later_down << 1)
                    best = _keep_better(first[0] + later[0], first[1] + later[1], split, best)
    return best


@routine
def _offset(shifts: Ints, k: int) -> Floats:
    """What makes a coordinate 1, 3 or 5 twice the value that it stands for."""
    return where(shifts >> k & 1 == 1, floats(-3 - 2 * SHIFT), -3 + 2 * SHIFT)


@routine
def _add_sums(
    x: Span,
    weights: Span,
    points: Span,
    count: int,
    shifts: Ints,
    factor: Floats,
    sums: tuple[Floats, Floats],
) -> tuple[Floats, Floats]:
    sum_xq, sum_qq = sums
    for i in range(count):
        value = (coordinate(points[i // AXES], i % AXES) + _offset(shifts, i // AXES)) * 0.5 * factor
        sum_xq += weights[i] * value * x[i]
        sum_qq += weights[i] * value * value
    return sum_xq, sum_qq


@routine
def _fit(book: int, x: Span, weights: Span, count: int, points: Span) -> tuple[Floats, Ints]:
    """The scale and the shifts. A group that nothing explains gets the lowest point, shifted up."""
    ranks = int_span(LARGEST_GROUP)
    _rank(x, count, ranks)
    _, scale, split = (
        _best_split(x, weights, ranks) if count == S_GROUP else _best_split_of_halves(x, weights, ranks)
    )
    empty = (split == NO_SPLIT) | (abs(extreme(x, count)) < (S_EPSILON if count == S_GROUP else M_EPSILON))
    mirrored, scale = scale < 0, where(scale < 0, -scale, scale)
    shifts = where(empty, 0, where(mirrored, 15 - (split >> 16), split >> 16))

    off_grid = ints(0)
    for k in range(count // AXES):
        at, pattern = k * AXES, ints(0)
        for axis in range(AXES):
            rank = ranks[at + axis]
            own = where(rank < split & 0xFF, 0, where(rank < split >> 8 & 0xFF, ints(1), 2))
            pattern |= where(mirrored, 2 - own, own) << 2 * axis
        entries = look_up(book, where(empty, 0, pattern))
        off_grid |= entries
        points[k] = nearest_points(book, entries, x + at, weights + at, AXES, scale * 0.5, _offset(shifts, k))
    sum_xq, sum_qq = _add_sums(x, weights, points, count, shifts, floats(1), (floats(0), floats(0)))
    scale = where((off_grid < 0) & (sum_xq > 0) & (sum_qq > 0), sum_xq / sum_qq, scale)
    return where(empty, 0, scale), shifts


@routine
def _quantize(
    book: int, x: Span, weights: Span, count: int, points: Span, shifts: Span, codes: Span
) -> Floats:
    """Fill in the points, and each group's shifts and scale code. Returns the largest scale."""
    scales, largest_scale = float_span(16), floats(0)
    for group in range(SUPER_BLOCK // count):
        at = group * count
        scales[group], shifts[group] = _fit(book, x + at, weights + at, count, points + at // AXES)
        largest_scale = at_least(largest_scale, scales[group])
    for group in range(SUPER_BLOCK // count):
        codes[group] = level(0.5 * (1 / (largest_scale / 15) * scales[group] - 1), 0, 7)
        shifts[group] = where(largest_scale == 0, 0, shifts[group])
    return where(largest_scale == 0, 0, largest_scale)


def iq1_s_weighted(x: Span, importance: Span, block: Span, book: int) -> None:
    weights, points, shifts, codes = float_span(SUPER_BLOCK), int_span(32), int_span(8), int_span(8)
    weigh_block(x, importance, True, 2, weights)
    put_half(block, _quantize(book, x, weights, S_GROUP, points, shifts, codes) / 15 * 1.125)
    for group in range(8):
        word = codes[group] << 12 | (shifts[group] & 1) << 15
        for k in range(4):
            index = index_of(book, points[4 * group + k], AXES)
            block[2 + 4 * group + k], word = index, word | index >> 8 << 3 * k
        block[34 + 2 * group], block[35 + 2 * group] = word, word >> 8


@routine
def _iq1_m(book: int, x: Span, importance: Span, weighted: bool, block: Span) -> None:
    weights, points, shifts, codes = float_span(SUPER_BLOCK), int_span(32), int_span(16), int_span(16)
    weigh_block(x, importance, weighted, 2, weights)
    largest_scale = _quantize(book, x, weights, M_GROUP, points, shifts, codes)
    nibbles, half, sums = int_span(32), int_span(2), (floats(0), floats(0))
    for group in range(16):
        at, factor = group * M_GROUP, to_floats(2 * codes[group] + 1)
        sums = _add_sums(x + at, weights + at, points + 2 * group, M_GROUP, shifts[group], factor, sums)
        for k in range(2):
            block[2 * group + k] = index = index_of(book, points[2 * group + k], AXES)
            nibbles[2 * group + k] = index >> 8 | (shifts[group] >> k & 1) << 3
    put_bits(block + 32, nibbles, 32, 1, 4, 0)

    # The unit is fitted once more, and its F16 is spread over the top of four words of codes.
    unit = where(sums[1] > 0, sums[0] / sums[1], largest_scale / 15)
    put_half(half, where(largest_scale == 0, 0, unit * 1.1125))
    for k in range(4):
        own = codes + 4 * k
        word = own[0] | own[1] << 3 | own[2] << 6 | own[3] << 9 | half[0] >> 4 * k << 12
        block[48 + 2 * k], block[49 + 2 * k] = word, word >> 8


def iq1_m(x: Span, importance: Span, block: Span, book: int) -> None:
    _iq1_m(book, x, importance, False, block)


def iq1_m_weighted(x: Span, importance: Span, block: Span, book: int) -> None:
    _iq1_m(book, x, importance, True, block)

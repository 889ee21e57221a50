"""ggml's searches for the scale of a group of weights. Each also fills in the levels that go with it."""

from .arithmetic import (
    GROUP_EPSILON,
    NEAREST_RANGE,
    at_least,
    at_most,
    extreme,
    largest,
    level,
    nearest,
    quick_level,
    sum_of_squares,
)
from .lanes import Floats, Span, any_lane, float_span, floats, routine, sqrt, to_floats, where

LARGEST_GROUP = 32
REFINEMENT_PASSES = 5
# Candidate grids, as (first, step, count): how many levels more than the type has the range is spread over.
WEIGHTED_GRIDS = (-0.9, 0.05, 37)


@routine
def weigh(x: Span, importance: Span, variance: Floats, count: int, weights: Span) -> Floats:
    """How much each weight's error counts under an importance matrix; returns the sum."""
    total = floats(0)
    for i in range(count):
        weights[i] = importance[i] * sqrt(variance + x[i] * x[i])
        total += weights[i]
    return total


@routine
def weigh_block(x: Span, importance: Span, weighted: bool, spread: int, weights: Span) -> None:
    """The same for 256 weights, with `spread` times their mean square. Without importance, their squares."""
    if weighted:
        weigh(x, importance, spread * sum_of_squares(x, 256) / 256, 256, weights)
    else:
        for i in range(256):
            weights[i] = x[i] * x[i]


@routine
def fit_symmetric(x: Span, weights: Span, count: int, half: int, finite: bool, levels: Span) -> Floats:
    """The scale for `x = scale * (level - half)`. Weights are `finite`; their groups' scales may not be.

    Each of 19 grids puts the extreme weight near level zero. The weights are rounded to it, the scale is
    fitted by least squares, and the grid that explains most wins.
    """
    peak, lowest, highest = extreme(x, count), floats(-half), floats(half - 1)
    weighted = float_span(LARGEST_GROUP)
    for i in range(count):
        weighted[i] = weights[i] * x[i]
    scale = best = winner = floats(0)
    for trial in range(19):
        tenths = 0 if trial == 0 else trial - 10 if trial < 10 else trial - 9
        inverse = -(half + floats(0.1) * tenths) / peak
        sum_xl = sum_ll = floats(0)
        for i in range(count):
            at = inverse * x[i]
            rounded = quick_level(at, lowest, highest) if finite else to_floats(level(at, -half, half - 1))
            sum_xl += weighted[i] * rounded
            sum_ll += weights[i] * rounded * rounded
        if trial == 0:
            scale, winner = where(sum_ll != 0, sum_xl / sum_ll, 0), inverse
            best = scale * sum_xl
        else:
            better = (sum_ll > 0) & (sum_xl * sum_xl > best * sum_ll)
            scale, winner = where(better, sum_xl / sum_ll, scale), where(better, inverse, winner)
            best = where(better, scale * sum_xl, best)
    empty = abs(peak) < GROUP_EPSILON
    for i in range(count):
        levels[i] = where(empty, 0, level(winner * x[i], -half, half - 1) + half)
    return where(empty, 0, scale)


@routine
def _affine_error(
    x: Span, weights: Span, rounded: Span, count: int, scale: Floats, offset: Floats, squared: bool
) -> Floats:
    error = floats(0)
    for i in range(count):
        miss = scale * rounded[i] + offset - x[i]
        error += weights[i] * (miss * miss if squared else abs(miss))
    return error


@routine
def fit_affine(
    x: Span,
    weights: Span,
    count: int,
    top: int,
    grids: tuple[float, float, int],
    squared: bool,
    saturating: bool,
    levels: Span,
) -> tuple[Floats, Floats]:
    """The scale and the offset, never positive, for `x = scale * level + offset`.

    Each grid runs from the best offset so far to the largest weight. The weights are rounded to it, both
    numbers are fitted by least squares, and the smallest error wins. ggml has two copies of this search:
    the one for importance matrices is `saturating`, and the other wraps around when a grid is far too fine.
    """
    low = high = x[0]
    sum_w, sum_x = weights[0], weights[0] * x[0]
    for i in range(1, count):
        low, high = at_most(x[i], low), at_least(x[i], high)
        sum_w += weights[i]
        sum_x += weights[i] * x[i]
    offset = origin = where(low > 0, 0, low)
    flat, winner = high == offset, top / (high - offset)
    scale, rounded = 1 / winner, float_span(LARGEST_GROUP)
    for i in range(count):
        rounded[i] = to_floats(level(winner * (x[i] - offset), 0, top))
    best = first = _affine_error(x, weights, rounded, count, scale, offset, squared)
    bottom = floats(-0.25)  # It rounds to zero. LLVM would spend two instructions on a limit of zero itself.
    for trial in range(grids[2]):
        inverse = (grids[0] + floats(grids[1]) * trial + top) / (high - offset)
        wraps = not saturating and any_lane(~(flat | (abs(inverse * (low - offset)) < NEAREST_RANGE)))
        sum_l = sum_ll = sum_xl = floats(0)
        for i in range(count):
            place = inverse * (x[i] - offset)
            step = to_floats(level(place, 0, top)) if wraps else quick_level(place, bottom, floats(top))
            rounded[i], weighted = step, weights[i] * step
            sum_l += weighted
            sum_ll += weighted * step
            sum_xl += weighted * x[i]
        determinant = sum_w * sum_ll - sum_l * sum_l
        new_offset = (sum_ll * sum_x - sum_l * sum_xl) / determinant
        new_scale = where(new_offset > 0, sum_xl / sum_ll, (sum_w * sum_xl - sum_x * sum_l) / determinant)
        new_offset = where(new_offset > 0, 0, new_offset)
        error = _affine_error(x, weights, rounded, count, new_scale, new_offset, squared)
        better = (determinant > 0) & (error < best) & ~flat
        winner, origin = where(better, inverse, winner), where(better, offset, origin)
        scale, offset = where(better, new_scale, scale), where(better, new_offset, offset)
        best = where(better, error, best)
    for i in range(count):
        place = winner * (x[i] - origin)
        if saturating:
            place = where(best < first, quick_level(place, bottom, floats(top)), place)
        levels[i] = where(flat, 0, level(place, 0, top))
    return where(flat, 0, scale), offset


@routine
def fit_greedy(x: Span, count: int, half: int, levels: Span) -> Floats:
    """The scale for `x = scale * (level - half)`, by moving one level at a time while the fit improves."""
    peak, rounded = extreme(x, count), float_span(LARGEST_GROUP)
    inverse, sum_xl, sum_ll = -half / peak, floats(0), floats(0)
    for i in range(count):
        rounded[i] = quick_level(inverse * x[i], floats(-half), floats(half - 1))
        sum_xl += x[i] * x[i] * x[i] * rounded[i]
        sum_ll += x[i] * x[i] * rounded[i] * rounded[i]
    for _ in range(REFINEMENT_PASSES):
        moved = False  # A lane that has settled stays so while the others go on.
        for i in range(count):
            weight, old = x[i] * x[i], rounded[i]
            rest_xl, rest_ll = sum_xl - weight * x[i] * old, sum_ll - weight * old * old
            new = to_floats(level(x[i] * rest_ll / rest_xl, -half, half - 1))
            new_xl, new_ll = rest_xl + weight * x[i] * new, rest_ll + weight * new * new
            better = (rest_xl > 0) & (new != old) & (new_ll > 0)
            better &= new_xl * new_xl * sum_ll > sum_xl * sum_xl * new_ll
            if any_lane(better):  # Mostly not, and then the next weight need not wait for this division.
                rounded[i], moved = where(better, new, old), True
                sum_xl, sum_ll = where(better, new_xl, sum_xl), where(better, new_ll, sum_ll)
        if not moved:
            break
    empty = abs(peak) < GROUP_EPSILON
    for i in range(count):
        levels[i] = where(empty, 0, nearest(rounded[i]) + half)
    return where(~empty & (sum_ll > 0), sum_xl / sum_ll, 0)


@routine
def _capped(value: Floats, top: int) -> Floats:
    return at_most(to_floats(nearest(value)), floats(top))


@routine
def fit_scales(x: Span, weights: Span, count: int, top: int, levels: Span) -> Floats:
    """The scale for `x = scale * level`, where `x` are the scales or offsets of a super-block's groups.

    The best of nine grids is refined as in `fit_greedy`. ggml keeps levels in bytes, where negatives wrap.
    """
    peak, best, winner = largest(x, count), floats(0), floats(0)
    for trial in range(9):
        tenths = 0 if trial == 0 else trial - 5 if trial < 5 else trial - 4
        inverse, error = (floats(0.1) * tenths + top) / peak, floats(0)
        for i in range(count):
            step = to_floats(nearest(inverse * x[i]) & 0xFF) if trial == 0 else _capped(inverse * x[i], top)
            miss = x[i] - 1 / inverse * step
            error += weights[i] * miss * miss
        if trial == 0:
            best, winner = error, inverse
        best, winner = where(error < best, error, best), where(error < best, inverse, winner)
    sum_xl = sum_ll = floats(0)
    for i in range(count):
        step = _capped(winner * x[i], top)
        levels[i] = nearest(step) & 0xFF
        sum_xl += weights[i] * x[i] * step
        sum_ll += weights[i] * step * step
    for _ in range(REFINEMENT_PASSES):
        moved = False
        for i in range(count):
            weight, old = weights[i], to_floats(levels[i])
            rest_xl, rest_ll = sum_xl - weight * x[i] * old, sum_ll - weight * old * old
            new = _capped(x[i] * rest_ll / rest_xl, top)
            new_xl, new_ll = rest_xl + weight * x[i] * new, rest_ll + weight * new * new
            better = (rest_xl > 0) & (rest_ll > 0) & (new != old)
            better &= new_xl * new_xl * sum_ll > sum_xl * sum_xl * new_ll
            if any_lane(better):
                levels[i], moved = where(better, nearest(new) & 0xFF, levels[i]), True
                sum_xl, sum_ll = where(better, new_xl, sum_xl), where(better, new_ll, sum_ll)
        if not moved:
            break
    empty = peak < GROUP_EPSILON
    for i in range(count):
        levels[i] = where(empty, 0, levels[i])
    return where(~empty & (sum_ll > 0), sum_xl / sum_ll, 0)

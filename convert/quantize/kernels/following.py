"""ggml's choice among neighbours for a series of falling scales, where most scales need no search.

Divided by the scale, the lead of one point over another is linear in the scale. So a quick estimate of the
errors tells down to which scale its winner leads by a margin that rounding could not overturn. Only a closer
race needs ggml's own arithmetic.

Two points are followed at a time, which halves the waits between the loops. Every span here has the items
for the two side by side, so that a lane past the last one of the first point is a lane of the second.
"""

from .arithmetic import at_least
from .codebooks import MOST_NEIGHBOURS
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
    to_floats,
    where,
)
from .neighbours import LARGEST_BITS, NO_OFFSET, nearest_points, neighbours_of
from .single_lanes import (
    lane_numbers,
    least_lane,
    load_vector,
    load_word,
    lowest_bit,
    multiply_add,
    peek,
    poke,
    set_lanes,
)

PAIR = 2
LARGEST_FLOAT_BITS, NOT_SEARCHED = 0x7F7FFFFF, -1
# Rounding moves a point's error by less than this share of its terms, and underflow by less than the other.
ROUNDING_SHARE, UNDERFLOW = 2.0**-16, 1e-26
# The places in a pair's span of terms, and in its span of what is known.
SQUARES, PRODUCTS, CONSTANT, MARGIN, DOWN_TO, TERMS = 0, 16, 32, 34, 36, 38
ENTRIES, POINTS, KNOWN = 0, 2, 4
# For an error and a slope of each neighbour of each lane. If it lies in one span with the terms, LLVM does
# not hoist those out of loops that mostly run once.
SCRATCH = 2 * PAIR * MOST_NEIGHBOURS


@routine
def start_following(
    x: Span, weights: Span, axes: int, largest_value: Floats, terms: Span, known: Span
) -> None:
    """For scales that take no coordinate beyond `largest_value`."""
    for k in range(PAIR):
        margin, constant = floats(UNDERFLOW), floats(0)
        for axis in range(axes):
            weight, value = weights[k * axes + axis], x[k * axes + axis]
            unit = from_bits(
                ints(127 - 4 * axis << 23)
            )  # It spares the estimate a shift for each coordinate.
            terms[SQUARES + PAIR * axis + k] = weight * unit * unit
            terms[PRODUCTS + PAIR * axis + k] = 2 * weight * value * unit
            widest_miss = largest_value + abs(value)
            margin += (weight * ROUNDING_SHARE + UNDERFLOW) * widest_miss * widest_miss
            constant += weight * value * value
        terms[MARGIN + k], terms[CONSTANT + k], terms[DOWN_TO + k] = margin, constant + margin, floats(0)
        known[ENTRIES + k], known[POINTS + k] = ints(0), ints(0)


@routine
def _estimate(
    neighbours: int, runs: int, lane: int, terms: Span, axes: int, scale: Floats, errors: Span, slopes: Span
) -> int:
    """Fill in each neighbour's error, roughly, and its weighted square. Returns the place of the least."""
    least = ints(LARGEST_BITS)
    for run in range(runs):
        points = load_vector(neighbours + 4 * LANES * run)
        squares = products = floats(NO_OFFSET)
        for axis in range(axes):
            value = to_floats(points & (7 if axes == 8 else 15) << 4 * axis)
            squares = multiply_add(value * peek(terms + SQUARES + PAIR * axis, lane), value, squares)
            products = multiply_add(value, floats(peek(terms + PRODUCTS + PAIR * axis, lane)), products)
        error = multiply_add(
            multiply_add(scale, squares, -products), scale, floats(peek(terms + CONSTANT, lane))
        )
        errors[run], slopes[run] = error, squares
        ranked = bits_of(error) & -MOST_NEIGHBOURS | lane_numbers() + LANES * run
        least = where(ranked < least, ranked, least)
    place: int = least_lane(least) & MOST_NEIGHBOURS - 1
    return place


@routine
def _reach(neighbours: int, runs: int, place: int, margin: float, errors: Span, slopes: Span) -> int:
    """The least lead of the neighbour at `place` over another, over how fast that one gains, as bits."""
    point, slope = load_word(neighbours + 4 * place), peek(slopes, place)
    to_beat, reach = peek(errors, place) + margin, ints(LARGEST_FLOAT_BITS)
    for run in range(runs):
        lead = errors[run] - to_beat
        own = bits_of(where(lead > 0, lead / at_least(slopes[run] - slope, floats(0)), 0))
        is_other = load_vector(neighbours + 4 * LANES * run) != point
        reach = where(is_other & (own < reach), own, reach)
    bits: int = least_lane(reach)
    return bits


@routine
def follow_points(
    book: int,
    points: Span,
    x: Span,
    weights: Span,
    axes: int,
    inverse: Floats,
    scale: Floats,
    terms: Span,
    known: Span,
    scratch: Span,
) -> None:
    """Replace a pair of the codebook's entries in `points` by the points, as `nearest_points` would."""
    scales, places, reaches, stale = float_span(PAIR), int_span(PAIR), int_span(PAIR), 0
    for k in range(PAIR):
        entries = points[k]
        holds = (entries == known[ENTRIES + k]) & (scale > terms[DOWN_TO + k])
        stale |= set_lanes((entries < 0) & ~holds) << LANES * k
        known[ENTRIES + k], known[POINTS + k] = entries, where(entries < 0, known[POINTS + k], entries)
        scales[k], reaches[k] = scale, ints(NOT_SEARCHED)

    # Two short loops, so that the processor can start on one lane before it is done with the last.
    errors, slopes = scratch, scratch + SCRATCH // 2
    waiting, used = stale, 0
    while waiting:
        lane, waiting = lowest_bit(waiting), waiting & waiting - 1
        neighbours, runs = neighbours_of(book, peek(known + ENTRIES, lane))
        own_scale = floats(peek(scales, lane))
        poke(
            places,
            lane,
            _estimate(neighbours, runs, lane, terms, axes, own_scale, errors + used, slopes + used),
        )
        used += runs
    waiting, used = stale, 0
    while waiting:
        lane, waiting = lowest_bit(waiting), waiting & waiting - 1
        neighbours, runs = neighbours_of(book, peek(known + ENTRIES, lane))
        place, margin = peek(places, lane), peek(terms + MARGIN, lane)
        poke(reaches, lane, _reach(neighbours, runs, place, margin, errors + used, slopes + used))
        poke(known + POINTS, lane, load_word(neighbours + 4 * place))
        used += runs

    for k in range(PAIR):
        searched, reach = reaches[k] != NOT_SEARCHED, where(reaches[k] > 0, from_bits(reaches[k]), 0)
        terms[DOWN_TO + k] = where(searched, scale - reach * inverse, terms[DOWN_TO + k])
        unsure = where(searched & (reaches[k] < 1), points[k], known[POINTS + k])
        at = k * axes
        points[k] = known[POINTS + k] = nearest_points(
            book, unsure, x + at, weights + at, axes, scale, floats(NO_OFFSET)
        )

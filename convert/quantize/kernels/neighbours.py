"""Finding the grid point that ggml chooses for a pattern of levels. `book` is the address of a codebook.

For a pattern off the grid, ggml takes the first of its neighbours with the least weighted error. Each lane
has other neighbours, so here the lanes take turns, and a vector holds neighbours instead of blocks.
"""

from .arithmetic import at_least
from .codebooks import PATTERNS
from .lanes import (
    LANES,
    Floats,
    Ints,
    Span,
    any_lane,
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
from .single_lanes import (
    lane_numbers,
    least_lane,
    load_vector,
    load_word,
    look_up,
    lowest_bit,
    multiply_add,
    peek,
    poke,
    set_lanes,
)

MOST_NEIGHBOURS = 512
LARGEST_BITS, LARGEST_FLOAT_BITS = 0x7FFFFFFF, 0x7F7FFFFF
NO_OFFSET = -0.0  # Unlike zero, it costs no addition.
# Rounding moves a point's error by less than this share of its terms, and underflow by less than the other.
ROUNDING_SHARE, UNDERFLOW = 2.0**-16, 1e-26
# The places in the span of terms that `follow_points` keeps for one point.
SQUARES, PRODUCTS, CONSTANT, MARGIN, DOWN_TO, TERMS = 0, 8, 16, 17, 18, 19
# The point whose levels are all zero. It has the index 0 in the grids of IQ2 and IQ3.
LOWEST_POINT = 0x11111111


@routine
def coordinate(points: Ints, axis: int) -> Floats:
    return to_floats(points >> 4 * axis & 15)


@routine
def level_bits(axes: int) -> int:
    return 2 if axes == 8 else 3


@routine
def index_of(book: int, points: Ints, axes: int) -> Ints:
    pattern = ints(0)
    for axis in range(axes):
        pattern |= (points >> 4 * axis + 1 & 7) << level_bits(axes) * axis
    return look_up(book + 4 * PATTERNS, pattern)


@routine
def _best_neighbour(
    neighbours: int, lane: int, x: Span, weights: Span, axes: int, scale: Floats, offset: Floats
) -> int:
    least, places = ints(LARGEST_BITS), ints(0)
    for run in range(load_word(neighbours) // LANES):
        points, error = load_vector(neighbours + 4 + 4 * LANES * run), floats(NO_OFFSET)
        for axis in range(axes):
            miss = scale * (coordinate(points, axis) + offset) - peek(x + axis, lane)
            error += peek(weights + axis, lane) * miss * miss
        nearer = bits_of(error) < least  # Floats that are not negative are ordered as their bits are.
        least, places = where(nearer, bits_of(error), least), where(nearer, LANES * run, places)
    place = least_lane(where(least == least_lane(least), places + lane_numbers(), LARGEST_BITS))
    point: int = load_word(neighbours + 4 + 4 * place)
    return point


@routine
def nearest_points(
    book: int, entries: Ints, x: Span, weights: Span, axes: int, scale: Floats, offset: Floats
) -> Ints:
    """The points for these `entries` of the codebook, where a weight is `scale * (coordinate + offset)`."""
    found, given = int_span(1), float_span(2)
    found[0], given[0], given[1] = entries, scale, offset
    waiting = set_lanes(entries < 0)
    while waiting:
        lane, waiting = lowest_bit(waiting), waiting & waiting - 1
        neighbours = book - 4 * peek(found, lane)
        own_scale, own_offset = floats(peek(given, lane)), floats(peek(given + 1, lane))
        poke(found, lane, _best_neighbour(neighbours, lane, x, weights, axes, own_scale, own_offset))
    return found[0]


@routine
def start_following(
    x: Span, weights: Span, axes: int, largest_value: Floats, terms: Span, known: Span
) -> None:
    """Prepare `follow_points` for scales that take no coordinate beyond `largest_value`."""
    margin = constant = floats(0)
    for axis in range(axes):
        # This spares the search a shift for each coordinate.
        unit = from_bits(ints(127 - 4 * axis << 23))
        terms[SQUARES + axis], terms[PRODUCTS + axis] = (
            weights[axis] * unit * unit,
            weights[axis] * x[axis] * unit,
        )
        widest_miss = largest_value + abs(x[axis])
        margin += (weights[axis] * ROUNDING_SHARE + UNDERFLOW) * widest_miss * widest_miss
        constant += weights[axis] * x[axis] * x[axis]
    terms[MARGIN] = margin + UNDERFLOW
    terms[CONSTANT], terms[DOWN_TO] = constant + terms[MARGIN], floats(0)
    known[0], known[1] = ints(0), ints(0)


@routine
def _estimate(
    neighbours: int, lane: int, terms: Span, axes: int, scale: Floats, errors: Span, slopes: Span
) -> int:
    """Fill in each neighbour's error, roughly, and its weighted square. Returns the place of the least."""
    least = ints(LARGEST_BITS)
    for run in range(load_word(neighbours) // LANES):
        points = load_vector(neighbours + 4 + 4 * LANES * run)
        squares = products = floats(NO_OFFSET)
        for axis in range(axes):
            value = to_floats(points & (7 if axes == 8 else 15) << 4 * axis)
            squares = multiply_add(value * peek(terms + SQUARES + axis, lane), value, squares)
            products = multiply_add(value, floats(peek(terms + PRODUCTS + axis, lane)), products)
        error = multiply_add(
            scale * squares - (products + products), scale, floats(peek(terms + CONSTANT, lane))
        )
        errors[run], slopes[run] = error, squares
        ranked = bits_of(error) & -MOST_NEIGHBOURS | lane_numbers() + LANES * run
        least = where(ranked < least, ranked, least)
    place: int = least_lane(least) & MOST_NEIGHBOURS - 1
    return place


@routine
def _reach(neighbours: int, place: int, margin: float, errors: Span, slopes: Span) -> int:
    """The least lead of the neighbour at `place` over another, over how fast that one gains, as bits."""
    point, slope = load_word(neighbours + 4 + 4 * place), peek(slopes, place)
    to_beat, reach = peek(errors, place) + margin, ints(LARGEST_FLOAT_BITS)
    for run in range(load_word(neighbours) // LANES):
        lead = errors[run] - to_beat
        own = bits_of(where(lead > 0, lead / at_least(slopes[run] - slope, floats(0)), 0))
        is_other = load_vector(neighbours + 4 + 4 * LANES * run) != point
        reach = where(is_other & (own < reach), own, reach)
    bits: int = least_lane(reach)
    return bits


@routine
def follow_points(
    book: int, entries: Ints, x: Span, weights: Span, axes: int, scale: Floats, terms: Span, known: Span
) -> Ints:
    """As `nearest_points` with no offset, for scales that fall from call to call. Most calls need no search.

    Divided by the scale, the lead of one point over another is linear in the scale. So a quick estimate of
    the errors tells down to which scale its winner leads by a margin that rounding could not overturn. Only
    a closer race needs ggml's own arithmetic. `known` keeps the entries and the points of the last call.
    """
    stale = (entries < 0) & ~((entries == known[0]) & (scale > terms[DOWN_TO]))
    known[0], known[1] = entries, where(entries < 0, known[1], entries)
    if not any_lane(stale):
        return known[1]

    # Two short loops, so that the processor can start on one lane before it is done with the last.
    errors, slopes = float_span(MOST_NEIGHBOURS), float_span(MOST_NEIGHBOURS)
    scales, places, reaches = float_span(1), int_span(1), int_span(1)
    scales[0], waiting, used = scale, set_lanes(stale), 0
    while waiting:
        lane, waiting = lowest_bit(waiting), waiting & waiting - 1
        neighbours, own_scale = book - 4 * peek(known, lane), floats(peek(scales, lane))
        poke(places, lane, _estimate(neighbours, lane, terms, axes, own_scale, errors + used, slopes + used))
        used += load_word(neighbours) // LANES
    waiting, used = set_lanes(stale), 0
    while waiting:
        lane, waiting = lowest_bit(waiting), waiting & waiting - 1
        neighbours, place, margin = (
            book - 4 * peek(known, lane),
            peek(places, lane),
            peek(terms + MARGIN, lane),
        )
        poke(reaches, lane, _reach(neighbours, place, margin, errors + used, slopes + used))
        poke(known + 1, lane, load_word(neighbours + 4 + 4 * place))
        used += load_word(neighbours) // LANES

    reach = from_bits(reaches[0])
    terms[DOWN_TO] = where(stale, scale - reach / scale, terms[DOWN_TO])
    unsure = where(stale & ~(reach > 0), entries, known[1])
    known[1] = nearest_points(book, unsure, x, weights, axes, scale, floats(NO_OFFSET))
    return known[1]

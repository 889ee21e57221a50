"""Finding the grid point that ggml chooses for a pattern of levels. `book` is the address of a codebook.

For a pattern off the grid, ggml takes the first of its neighbours with the least weighted error. Each lane
has other neighbours, so here the lanes take turns, and a vector holds neighbours instead of blocks.
"""

from .codebooks import COUNT_BITS, OFF_GRID, PATTERNS
from .lanes import (
    LANES,
    Floats,
    Ints,
    Span,
    bits_of,
    float_span,
    floats,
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
    peek,
    poke,
    set_lanes,
)

LARGEST_BITS = 0x7FFFFFFF
NO_OFFSET = -0.0  # Unlike zero, it costs no addition.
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
def neighbours_of(book: int, entry: int) -> tuple[int, int]:
    """The address of their first vector, and the number of vectors."""
    return book + 4 * LANES * (entry - OFF_GRID >> COUNT_BITS), entry & (1 << COUNT_BITS) - 1


@routine
def _best_neighbour(
    neighbours: int, runs: int, lane: int, x: Span, weights: Span, axes: int, scale: Floats, offset: Floats
) -> int:
    least, places = ints(LARGEST_BITS), ints(0)
    for run in range(runs):
        points, error = load_vector(neighbours + 4 * LANES * run), floats(NO_OFFSET)
        for axis in range(axes):
            miss = scale * (coordinate(points, axis) + offset) - peek(x + axis, lane)
            error += peek(weights + axis, lane) * miss * miss
        nearer = bits_of(error) < least  # Floats that are not negative are ordered as their bits are.
        least, places = where(nearer, bits_of(error), least), where(nearer, LANES * run, places)
    place = least_lane(where(least == least_lane(least), places + lane_numbers(), LARGEST_BITS))
    point: int = load_word(neighbours + 4 * place)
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
        neighbours, runs = neighbours_of(book, peek(found, lane))
        own_scale, own_offset = floats(peek(given, lane)), floats(peek(given + 1, lane))
        poke(found, lane, _best_neighbour(neighbours, runs, lane, x, weights, axes, own_scale, own_offset))
    return found[0]

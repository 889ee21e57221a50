"""ggml's roundings and bit layouts, matched for every input, overflow included."""

from .lanes import (
    Floats,
    Ints,
    Span,
    bits_of,
    floats,
    from_bits,
    ints,
    rint,
    routine,
    to_floats,
    to_ints,
    where,
)

# Adding 1.5 * 2**23 leaves the nearest integer in a float's low bits. Past `NEAREST_RANGE` it wraps around.
ROUNDING_MAGIC = 12582912.0
NEAREST_RANGE = 4194303.0
# ggml takes a group whose largest magnitude is below this for zeros.
GROUP_EPSILON = 1e-15

SMALLEST_NORMAL_HALF = 2.0**-14
HALF_STEP = 2.0**-24
HALF_INFINITY = 0x7C00
HALF_TO_FLOAT_BIAS = (127 - 15) << 23


@routine
def at_most(value: Floats, limit: Floats) -> Floats:
    """NaN gives the limit."""
    return where(value < limit, value, limit)


@routine
def at_least(value: Floats, limit: Floats) -> Floats:
    """NaN gives the limit."""
    return where(value > limit, value, limit)


@routine
def nearest(value: Floats) -> Ints:
    return (bits_of(value + ROUNDING_MAGIC) & 0x7FFFFF) - 0x400000


@routine
def level(value: Floats, lowest: int, highest: int) -> Ints:
    """The nearest integer between the two."""
    rounded = nearest(value)
    rounded = where(rounded < highest, rounded, highest)
    return where(rounded > lowest, rounded, lowest)


@routine
def quick_level(value: Floats, lowest: Floats, highest: Floats) -> Floats:
    """The same in half the instructions, for values within `NEAREST_RANGE`."""
    return rint(at_most(at_least(value, lowest), highest))


@routine
def truncated(value: Floats) -> Ints:
    """C's cast to a byte. It is undefined for infinity and NaN, where x86 gives zero."""
    return to_ints(where(abs(value) < NEAREST_RANGE, value, 0))


@routine
def signed_byte(value: Ints) -> Ints:
    return value << 24 >> 24


@routine
def reciprocal(value: Floats) -> Floats:
    return where(value != 0, 1 / value, 0)


@routine
def extreme(x: Span, count: int) -> Floats:
    """The first value of the largest magnitude, with its sign."""
    peak, magnitude = floats(0), floats(0)
    for i in range(count):
        peak = where(abs(x[i]) > magnitude, x[i], peak)
        magnitude = at_least(abs(x[i]), magnitude)
    return peak


@routine
def largest(x: Span, count: int) -> Floats:
    """Zero if no value is positive."""
    peak = floats(0)
    for i in range(count):
        peak = at_least(x[i], peak)
    return peak


@routine
def sum_of_squares(x: Span, count: int) -> Floats:
    total = floats(0)
    for i in range(count):
        total += x[i] * x[i]
    return total


@routine
def from_half(half: Ints) -> Floats:
    """The finite F16 in the low 16 bits."""
    magnitude = half & 0x7FFF
    normal = from_bits((magnitude << 13) + HALF_TO_FLOAT_BIAS)
    value = where(magnitude < 0x400, to_floats(magnitude) * HALF_STEP, normal)
    return from_bits(bits_of(value) | (half & 0x8000) << 16)


@routine
def to_half(value: Floats) -> Ints:
    """The bits of an F16, rounded to even. NaN becomes infinity."""
    bits = bits_of(abs(value))
    normal = (bits - HALF_TO_FLOAT_BIAS + 0xFFF + (bits >> 13 & 1)) >> 13
    half = where(abs(value) < SMALLEST_NORMAL_HALF, nearest(abs(value) / HALF_STEP), normal)
    return where(half < HALF_INFINITY, half, HALF_INFINITY) | bits_of(value) >> 16 & 0x8000


@routine
def put_half(block: Span, value: Floats) -> Floats:
    """Store two bytes of F16, and return what they hold."""
    half = to_half(value)
    block[0], block[1] = half, half >> 8
    return from_half(half)


@routine
def put_bits(block: Span, levels: Span, count: int, stride: int, bits: int, shift: int) -> None:
    """Pack `bits` bits of each level, from bit `shift` up. Levels `stride` apart share a byte."""
    per_byte = 8 // bits
    for run in range(count // (stride * per_byte)):
        for i in range(stride):
            byte = ints(0)
            for k in range(per_byte):
                byte |= (levels[(run * per_byte + k) * stride + i] >> shift & (1 << bits) - 1) << k * bits
            block[run * stride + i] = byte

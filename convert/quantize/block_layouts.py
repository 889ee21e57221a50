"""Where a block's bytes keep each weight's level and each group's scale, for the types with even grids."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

# For each number in a block, the places of its bits, lowest first.
BitPlaces = NDArray[np.intp]

IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


@dataclass(frozen=True)
class BlockLayout:
    """A weight is its group's step times its level's value, and in an `affine` type plus the group's least.

    The step is the F16 at the byte `unit`, times the group's scale less `scale_zero` if there are `scales`.
    A `signed` number is stored with its highest bit the other way round.
    """

    levels: BitPlaces
    values: Sequence[int]
    unit: int = 0
    affine: bool = False
    scales: BitPlaces | None = None
    scale_zero: int = 0
    signed_levels: bool = False
    signed_scales: bool = False

    @property
    def groups(self) -> int:
        return 1 if self.scales is None else len(self.scales)


def _packed(count: int, *fields: tuple[int, int, int]) -> BitPlaces:
    """A field is its first byte, its bits, and how many numbers in a row get the same bits of their bytes."""
    index = np.arange(count)
    places = []
    for start, bits, run in fields:
        rounds, place_in_byte = np.divmod(index // run, 8 // bits)
        first = 8 * (start + rounds * run + index % run) + bits * place_in_byte
        places += [first + bit for bit in range(bits)]
    return np.stack(places, axis=1)


def _listed(count: int, places_of: Callable[[int], list[int]]) -> BitPlaces:
    return np.array([places_of(group) for group in range(count)])


def _bits(byte: int, first: int, stop: int) -> list[int]:
    return [8 * byte + bit for bit in range(first, stop)]


# Q4_K's and Q5_K's last four scales have their upper bits in the bytes of the first four.
_SIX_BITS = _listed(8, lambda n: _bits(4 + n, 0, 6) if n < 4 else _bits(8 + n, 0, 4) + _bits(n, 6, 8))

LAYOUTS = {
    "Q4_0": BlockLayout(_packed(32, (2, 4, 16)), range(-8, 8)),
    "Q4_1": BlockLayout(_packed(32, (4, 4, 16)), range(16), affine=True),
    "Q5_0": BlockLayout(_packed(32, (6, 4, 16), (2, 1, 1)), range(-16, 16)),
    "Q5_1": BlockLayout(_packed(32, (8, 4, 16), (4, 1, 1)), range(32), affine=True),
    "Q8_0": BlockLayout(_packed(32, (2, 8, 32)), range(-128, 128), signed_levels=True),
    "IQ4_NL": BlockLayout(_packed(32, (2, 4, 16)), IQ4_LEVELS),
    "IQ4_XS": BlockLayout(
        _packed(256, (8, 4, 16)), IQ4_LEVELS, scales=_packed(8, (4, 4, 1), (2, 2, 1)), scale_zero=32
    ),
    "Q2_K": BlockLayout(
        _packed(256, (16, 2, 32)), range(4), 80, affine=True, scales=_listed(16, lambda n: _bits(n, 0, 4))
    ),
    "Q3_K": BlockLayout(
        _packed(256, (32, 2, 32), (0, 1, 32)),
        range(-4, 4),
        108,
        scales=_packed(16, (96, 4, 8), (104, 2, 4)),
        scale_zero=32,
    ),
    "Q4_K": BlockLayout(_packed(256, (16, 4, 32)), range(16), affine=True, scales=_SIX_BITS),
    "Q5_K": BlockLayout(_packed(256, (48, 4, 32), (16, 1, 32)), range(32), affine=True, scales=_SIX_BITS),
    "Q6_K": BlockLayout(
        _packed(256, (0, 4, 64), (128, 2, 32)),
        range(-32, 32),
        208,
        scales=_packed(16, (192, 8, 16)),
        scale_zero=128,
        signed_scales=True,
    ),
}


def read_numbers(blocks: NDArray[np.uint8], places: BitPlaces, signed: bool = False) -> NDArray[np.uint8]:
    """For blocks in rows, a row of numbers each."""
    bits = np.unpackbits(blocks, axis=1, bitorder="little")[:, places]
    return np.packbits(bits, axis=2, bitorder="little")[..., 0] ^ np.uint8(128 * signed)


def with_numbers(
    blocks: NDArray[np.uint8], places: BitPlaces, numbers: NDArray[np.uint8], signed: bool = False
) -> NDArray[np.uint8]:
    bits = np.unpackbits(blocks.T, axis=0, bitorder="little")
    stored = numbers.T ^ np.uint8(128 * signed)
    for bit in range(places.shape[1]):
        bits[places[:, bit]] = stored >> bit & 1
    return np.ascontiguousarray(np.packbits(bits, axis=0, bitorder="little").T)

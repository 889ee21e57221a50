"""Where a block's bytes keep its levels, scales and units, for the types whose weights are rounded singly."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

# For each number in a block, the places of its bits, lowest first.
BitPlaces = NDArray[np.intp]

IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


@dataclass(frozen=True, eq=False)
class BlockLayout:
    """A weight is its level's value times its group's step, and in an affine type plus the group's least.

    The step is the F16 at the byte `unit`, times the group's scale if there are `scales`. An affine type has
    a second F16 behind the first. That is the least itself or, times the group's one of the `mins`, minus
    the least. A number is stored with its `zero` added, in two's complement.
    """

    levels: BitPlaces
    values: Sequence[int]
    level_zero: int = 0
    unit: int = 0
    affine: bool = False
    scales: BitPlaces | None = None
    scale_zero: int = 0
    mins: BitPlaces | None = None

    @property
    def groups(self) -> int:
        return 1 if self.scales is None else len(self.scales)

    @property
    def scale_range(self) -> tuple[int, int]:
        if self.scales is None:
            return 1, 1
        count = 1 << self.scales.shape[1]
        return (0, count - 1) if self.affine else (-count // 2, count // 2 - 1)

    @cached_property
    def bit_sources(self) -> NDArray[np.int32]:
        """For each bit of a block: 32 times the index of the number that it is from, plus which bit of that.

        The numbers are the levels, a scale for each group, a min for each group, and the two units.
        """
        size = len(self.levels)
        units = 8 * self.unit + np.arange(16 * (1 + self.affine)).reshape(-1, 16)
        fields = {0: self.levels, size: self.scales, size + self.groups: self.mins}
        fields[size + 2 * self.groups] = units
        sources = {}
        for first, places in fields.items():
            if places is not None:
                for (number, bit), place in np.ndenumerate(places):
                    sources[int(place)] = 32 * (first + number) + bit
        return np.array([sources[place] for place in range(len(sources))], np.int32)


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


def _six_bits(group: int, is_min: bool) -> list[int]:
    """Q4_K's and Q5_K's last four scales and mins have their upper bits in the bytes of the first four."""
    if group < 4:
        return _bits(4 + 4 * is_min + group, 0, 6)
    return _bits(8 + group, 4 * is_min, 4 * is_min + 4) + _bits(4 * is_min + group, 6, 8)


_SCALES, _MINS = _listed(8, lambda n: _six_bits(n, False)), _listed(8, lambda n: _six_bits(n, True))

LAYOUTS = {
    "Q4_0": BlockLayout(_packed(32, (2, 4, 16)), range(-8, 8), level_zero=8),
    "Q4_1": BlockLayout(_packed(32, (4, 4, 16)), range(16), affine=True),
    "Q5_0": BlockLayout(_packed(32, (6, 4, 16), (2, 1, 1)), range(-16, 16), level_zero=16),
    "Q5_1": BlockLayout(_packed(32, (8, 4, 16), (4, 1, 1)), range(32), affine=True),
    # ggml's dot products may negate a weight, which -128 does not survive.
    "Q8_0": BlockLayout(_packed(32, (2, 8, 32)), range(-127, 128)),
    "IQ4_NL": BlockLayout(_packed(32, (2, 4, 16)), IQ4_LEVELS),
    "IQ4_XS": BlockLayout(
        _packed(256, (8, 4, 16)), IQ4_LEVELS, scales=_packed(8, (4, 4, 1), (2, 2, 1)), scale_zero=32
    ),
    "Q2_K": BlockLayout(
        _packed(256, (16, 2, 32)),
        range(4),
        unit=80,
        affine=True,
        scales=_listed(16, lambda n: _bits(n, 0, 4)),
        mins=_listed(16, lambda n: _bits(n, 4, 8)),
    ),
    "Q3_K": BlockLayout(
        _packed(256, (32, 2, 32), (0, 1, 32)),
        range(-4, 4),
        level_zero=4,
        unit=108,
        scales=_packed(16, (96, 4, 8), (104, 2, 4)),
        scale_zero=32,
    ),
    "Q4_K": BlockLayout(_packed(256, (16, 4, 32)), range(16), affine=True, scales=_SCALES, mins=_MINS),
    "Q5_K": BlockLayout(
        _packed(256, (48, 4, 32), (16, 1, 32)), range(32), affine=True, scales=_SCALES, mins=_MINS
    ),
    "Q6_K": BlockLayout(
        _packed(256, (0, 4, 64), (128, 2, 32)),
        range(-32, 32),
        level_zero=32,
        unit=208,
        scales=_packed(16, (192, 8, 16)),
    ),
}

"""Whether one file is closer to the baseline than another, from their distances on the same tokens."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..convert.checkpoint.lazy import Array
from ..formats.comparison import Pairing, Verdict
from .figures import ByRow

# Files within the first share of each other are rivals, and within the second they are equally large.
ABOUT_THE_SIZE, THE_SAME_SIZE = 0.03, 0.005
# Neighbouring tokens are not independent, so the error comes from the means of long stretches of them.
STRETCHES = 32
# A table holds many pairs, and of those one in twenty would differ by two errors through chance alone.
STANDARD_ERRORS = 3


@dataclass(frozen=True)
class Measured:
    name: str
    size: int
    rows: ByRow

    @property
    def distances(self) -> Array:
        if "cosine" in self.rows:
            return 1 - self.rows["cosine"]
        return self.rows["kl" if "kl" in self.rows else "score_difference"]


def pair_with_best(file: Measured, files: Sequence[Measured]) -> Pairing | None:
    """None if no other file is about as large."""
    rivals = [
        other for other in files if other is not file and abs(other.size / file.size - 1) <= ABOUT_THE_SIZE
    ]
    if not rivals:
        return None
    best = min(rivals, key=lambda other: float(other.distances.mean()))
    differences = file.distances - best.distances
    means = [stretch.mean() for stretch in np.array_split(differences, min(STRETCHES, len(differences)))]
    error = float(np.std(means)) / math.sqrt(max(1, len(means) - 1))
    difference = float(differences.mean())
    is_clear = len(means) > 1 and abs(difference) > STANDARD_ERRORS * error
    verdict = _verdict(difference, file.size / best.size - 1) if is_clear else "no clear difference"
    return Pairing(other=best.name, difference=difference, standard_error=error, verdict=verdict)


def _verdict(difference: float, larger_by: float) -> Verdict:
    if difference < 0:
        return "closer, but larger" if larger_by > THE_SAME_SIZE else "better"
    return "smaller, but further" if larger_by < -THE_SAME_SIZE else "worse"

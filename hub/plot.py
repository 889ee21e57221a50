"""The plot of size against KL divergence, as SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from ..formats.findings import Quality, qualities
from ..formats.report import Report
from .pages import render

PLOT = "quality.svg"
WIDTH, HEIGHT = 640, 380
LEFT, RIGHT, TOP, BOTTOM = 72, 560, 20, 328
LABEL_HEIGHT, LETTER_WIDTH, LABEL_GAP = 14, 9, 9
# A logarithmic axis has no zero, and below this a divergence is rounding noise.
LEAST_KL = 1e-7
# Each axis reaches this factor beyond its outermost point.
SIZE_MARGIN, KL_MARGIN = 1.04, 1.3


@dataclass(frozen=True)
class Mark:
    """A quant's point, the ends of its error bar, and the baseline of its label."""

    quant: str
    x: int
    y: int
    top: int
    bottom: int
    label_y: int


def plot_quality(report: Report) -> str | None:
    return plot_qualities(qualities(report))


def plot_qualities(largest_first: Sequence[Quality]) -> str | None:
    """None where no quant has a divergence to show: an embedding model, or a lone baseline."""
    points = [q for q in largest_first if LEAST_KL < q.measures.get("kl", 0) < math.inf and q.size]
    if not points:
        return None
    bars = [_error_bar(point) for point in points]
    sizes = (points[-1].size / SIZE_MARGIN, points[0].size * SIZE_MARGIN)
    kls = (min(low for low, _ in bars) / KL_MARGIN, max(high for _, high in bars) * KL_MARGIN)
    x = partial(_place, sizes, LEFT, RIGHT)
    y = partial(_place, kls, BOTTOM, TOP)
    marks = [
        Mark(point.quant, x(point.size), y(point.measures["kl"]), y(high), y(low), 0)
        for point, (low, high) in zip(points, bars, strict=True)
    ]
    return render(
        "quality.svg.jinja",
        frame={"width": WIDTH, "height": HEIGHT, "left": LEFT, "right": RIGHT, "top": TOP, "bottom": BOTTOM},
        x_ticks=[(size, x(size)) for size in _ticks(*sizes)],
        y_ticks=[(f"{kl:g}", y(kl)) for kl in _ticks(*kls)],
        marks=_with_labels(marks),
        gap=LABEL_GAP,
    )


def _error_bar(point: Quality) -> tuple[float, float]:
    kl = point.measures["kl"]
    error = point.measures.get("kl_standard_error", 0)
    return max(kl - error, kl / 4), kl + error


def _place(ends: tuple[float, float], start: int, stop: int, value: float) -> int:
    """Both axes are logarithmic, which spreads out the small quants."""
    return round(start + (stop - start) * math.log(value / ends[0]) / math.log(ends[1] / ends[0]))


def _ticks(low: float, high: float) -> list[float]:
    """The roundest numbers of which at least three lie between the two."""
    powers = range(math.floor(math.log10(low)), math.floor(math.log10(high)) + 1)
    for leading in ((1,), (1, 2, 5), (1, 1.5, 2, 3, 5, 7)):
        numbers = [digits * 10.0**power for power in powers for digits in leading]
        ticks = [number for number in numbers if low <= number <= high]
        if len(ticks) >= 3:
            return ticks
    least = (high - low) / 6
    step = next(
        s for factor in (1, 2, 5, 10) if (s := factor * 10.0 ** math.floor(math.log10(least))) >= least
    )
    return [step * count for count in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _with_labels(marks: Sequence[Mark]) -> list[Mark]:
    """Each label stands to the right of its point, as near as it can without covering a point or a label."""
    taken = [(mark.x - 5, mark.x + 5, mark.y + 4) for mark in marks]
    labelled = []
    for mark in marks:
        left = mark.x + LABEL_GAP
        right = mark.x + LABEL_GAP + LETTER_WIDTH * len(mark.quant)
        beside = [line for start, stop, line in taken if start < right and left < stop]
        lines = sorted(range(TOP, BOTTOM), key=lambda line: abs(line - mark.y - 4))
        free = (line for line in lines if all(abs(line - other) >= LABEL_HEIGHT for other in beside))
        labelled.append(replace(mark, label_y=next(free, mark.y + 4)))
        taken.append((left, right, labelled[-1].label_y))
    return labelled

"""The plot of size against KL divergence, as SVG."""

import math

from ..formats.findings import qualities
from ..formats.report import Report
from .pages import render

PLOT = "quality.svg"
WIDTH, HEIGHT = 560, 320
LEFT, RIGHT, TOP, BOTTOM = 72, 530, 24, 268
LABEL_HEIGHT, LABEL_WIDTH = 14, 64
# A logarithmic axis has no zero, and below this a divergence is rounding noise.
LEAST_KL = 1e-7


def plot_quality(report: Report) -> str | None:
    """None where no quant has a divergence to show: an embedding model, or a lone baseline."""
    measured = [(q.quant, q.size, q.measures.get("kl", 0)) for q in qualities(report)]
    points = [(quant, size, kl) for quant, size, kl in measured if LEAST_KL < kl < math.inf]
    if not points:
        return None
    low = math.floor(math.log10(min(kl for _, _, kl in points)))
    high = math.floor(math.log10(max(kl for _, _, kl in points))) + 1
    tick = _round_step(points[0][1] / 4)
    ticks = [tick * n for n in range(math.ceil(points[0][1] * 1.1 / tick) + 1)]

    def x(size: float) -> int:
        return round(LEFT + (RIGHT - LEFT) * size / ticks[-1])

    def y(kl: float) -> int:
        return round(BOTTOM - (BOTTOM - TOP) * (math.log10(kl) - low) / (high - low))

    marks: list[tuple[str, int, int, int]] = []
    for quant, size, kl in points:
        label_y = y(kl) + 4
        while any(abs(x(size) - m[1]) < LABEL_WIDTH and abs(label_y - m[3]) < LABEL_HEIGHT for m in marks):
            label_y -= 2
        marks.append((quant, x(size), y(kl), label_y))
    return render(
        "quality.svg.jinja",
        frame={"width": WIDTH, "height": HEIGHT, "left": LEFT, "right": RIGHT, "top": TOP, "bottom": BOTTOM},
        x_ticks=[(size, x(size)) for size in ticks],
        y_ticks=[(f"{10.0**power:g}", y(10.0**power)) for power in range(low, high + 1)],
        marks=marks,
    )


def _round_step(least: float) -> float:
    magnitude = 10.0 ** math.floor(math.log10(least))
    return next(factor * magnitude for factor in (1, 2, 5, 10) if factor * magnitude >= least)

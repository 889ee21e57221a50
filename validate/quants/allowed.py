"""The most that a quant may lose, by its bits per weight, unless the recipe says otherwise."""

import math
import re

from ...formats.output import Output
from ...formats.quants import FILE_TYPES
from ...measure.figures import MEASURES

# About twice the worst that a right file of a real model has shown. docs/reference/quantization.md has the
# figures.
BOUNDS = {
    16: (0.02, 0.999, 0.05),
    8: (0.15, 0.995, 0.2),
    6: (0.8, 0.99, 0.4),
    5: (0.9, 0.97, 0.6),
    4: (1.0, 0.9, 1.0),
    3: (2.4, 0.85, 1.5),
    2: (4.5, 0.6, 3.0),
    1: (6.5, 0.5, 4.0),
}
# A model that was trained for one of these loses little in it. Any other is ruined.
TERNARY, TERNARY_BITS = ("TQ1_0", "TQ2_0", "Q1_0", "Q2_0"), 4


def nominal_bits(output: Output) -> int:
    """The number in a standard quant's name. A mix of one's own gets the whole bits of its layers."""
    if output.quant in TERNARY:
        return TERNARY_BITS
    if output.quant in FILE_TYPES and (number := re.search(r"\d+", output.quant)):
        return int(number[0])
    matrices = [t.info for t in output.tensors.values() if len(t.info.shape) > 1 and "blk." in t.info.name]
    return 8 * sum(info.size for info in matrices) // max(1, sum(math.prod(info.shape) for info in matrices))


def default_bound(measure: str, bits: int) -> float:
    row = max((number for number in BOUNDS if number <= bits), default=min(BOUNDS))
    return BOUNDS[row][MEASURES.index(measure)]

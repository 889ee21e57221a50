"""Whether two sets of RoPE sections, for time, height and width, compute the same within a context."""

import math
from collections.abc import Sequence
from typing import Any

from ...formats.mapped import MappedModel

SECTIONS = "rope.dimension_sections"
# llama.cpp gives each axis one run of frequencies in these, and deals them out in turn in the others.
IN_RUNS = ("qwen2vl", "glm4", "glm4moe", "paddleocr")
# A frequency that turns by less than this over the whole context carries next to no position.
SMALL_ANGLE = 2 * math.pi / 20


def sections_agree(model: MappedModel, ours: Any, theirs: Any) -> bool:
    """Dealt in turn, even sections and the source's own differ only in the very lowest frequencies."""
    if model.architecture in IN_RUNS or not isinstance(theirs, tuple) or len(theirs) != len(ours):
        return False
    if not all(type(count) is int and count >= 0 for count in theirs) or sum(theirs) != sum(ours):
        return False
    pairs, base = sum(ours), model.setting("rope.freq_base")
    differing = [pair for pair in range(pairs) if _axis(ours, pair) != _axis(theirs, pair)]
    fastest = base ** (-min(differing, default=pairs) / pairs)
    return bool(fastest * model.setting("context_length") < SMALL_ANGLE)


def _axis(sections: Sequence[int], pair: int) -> int | None:
    """None where the section is used up, and the frequency does not turn at all."""
    turn, axis = divmod(pair, 3)
    return axis if turn < sections[axis] else None

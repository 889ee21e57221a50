"""Spending a budget of bytes on tensors' types, where each byte takes most off the expected loss."""

import heapq
import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ..convert.quantize.encode import checked_rows
from ..convert.quantize.plan import LOW_BIT_TYPES
from ..formats.header import aligned
from ..formats.mapped import MappedTensor
from ..formats.tensor_types import block_weights, byte_count
from ..runtime import ggml
from ..runtime.ggml import Floats

CANDIDATES = (
    "Q8_0", "Q6_K", "Q5_1", "Q5_K", "Q5_0", "Q4_1", "Q4_K", "IQ4_NL", "IQ4_XS",
    "Q3_K", "IQ3_S", "IQ3_XXS", "Q2_K", "IQ2_S", "IQ2_XS", "IQ2_XXS",
)  # fmt: skip
SAMPLED_ROWS, SAMPLED_TABLE_ROWS = 32, 256


@dataclass(frozen=True)
class Option:
    type: str
    size: int
    loss: float


def allowed_types(tensor: MappedTensor, has_importance: bool) -> list[str]:
    fitting = [kind for kind in CANDIDATES if tensor.shape[-1] % block_weights(kind) == 0]
    return [kind for kind in fitting if has_importance or kind not in LOW_BIT_TYPES]


def stored_size(tensor: MappedTensor, tensor_type: str) -> int:
    return aligned(byte_count(tensor_type, math.prod(tensor.shape)))


def rounding_errors(tensor: MappedTensor, importance: Floats | None) -> dict[str, float]:
    """For each type that it allows, the error in the outputs of some of its rows."""
    spans = list(tensor.chunks())
    span = spans[len(spans) // 2]
    rows = ggml.widen(checked_rows(tensor, span, ["Q8_0"]))
    count = SAMPLED_TABLE_ROWS if importance is None else SAMPLED_ROWS
    rows = np.ascontiguousarray(rows[:: max(1, len(rows) // count)])
    weights = None if importance is None else importance[span[0] // tensor.rows_per_matrix]
    errors = {}
    for kind in allowed_types(tensor, weights is not None):
        residual = ggml.dequantize(kind, ggml.quantize(kind, rows, weights)).reshape(rows.shape) - rows
        errors[kind] = float((np.square(residual) * (1 if weights is None else weights)).sum())
    return errors


def allocate(options: Mapping[str, list[Option]], budget: int) -> dict[str, str] | None:
    """From the smallest types up, by the steps that gain most for a byte. None if those do not fit."""
    chosen = {
        name: min(each, key=lambda option: (option.size, option.loss)) for name, each in options.items()
    }
    left = budget - sum(option.size for option in chosen.values())
    if left < 0:
        return None
    steps: list[tuple[float, str, int]] = []

    def offer(name: str) -> None:
        now = chosen[name]
        gains = [
            ((option.loss - now.loss) / (option.size - now.size), name, number)
            for number, option in enumerate(options[name])
            if 0 < option.size - now.size <= left and option.loss < now.loss
        ]
        if gains:
            heapq.heappush(steps, min(gains))

    for name in options:
        offer(name)
    while steps:
        _, name, number = heapq.heappop(steps)
        cost = options[name][number].size - chosen[name].size
        if cost <= left:
            chosen[name], left = options[name][number], left - cost
        offer(name)
    return {name: option.type for name, option in chosen.items()}

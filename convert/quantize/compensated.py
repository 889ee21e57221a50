"""Error-compensating rounding of one matrix: what one block gets wrong, the later blocks make up for.

With the inputs' second moments H = R Rᵀ for an upper triangular R, the error e of a row costs |Rᵀe|². Each
term of that holds only the errors of earlier columns, so the columns can be rounded in turn.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ...formats.tensor_types import block_weights, byte_count
from ...runtime import ggml
from ...runtime.ggml import Bytes, Floats
from .block_layouts import LAYOUTS, BlockLayout, read_numbers, with_numbers
from .encode import Quantizer

# Shares of each diagonal entry and of their median. Without them, the calibration text would be overfitted.
OWN_DAMPING, COMMON_DAMPING = 0.2, 0.1
# Beside ggml's own scale, each group tries these factors on it.
SCALE_FACTORS = (1, 0.88, 0.91, 0.94, 0.96, 0.98, 1.02, 1.04, 1.07)
# A grid without an offset has one more level below zero than above, so its mirror image is another grid.
MIRRORED_FACTORS = (-0.9, -0.93, -0.96, -0.99, -1.02, -1.05, -1.08, -1.12)
LARGEST_UNIT = np.finfo(np.float16).max


@dataclass(frozen=True)
class Factor:
    """`upper` is R, for the columns in `order`. Blocks, and the groups within them, stay together.

    `inverses` are those of R's blocks on the diagonal. R Rᵀ is the damped moments divided by `unit`.
    """

    order: NDArray[np.intp]
    upper: Floats
    inverses: Floats
    unit: float

    @classmethod
    def of(cls, moments: Floats, tensor_type: str, tokens: int) -> Self:
        """The fewer the `tokens`, the less is believed of how the columns go together."""
        block, groups = grouping(tensor_type)
        unit = float(moments.diagonal().mean())
        diagonal = moments.diagonal() / unit
        order = _heaviest_first(diagonal.reshape(-1, groups, block // groups))
        backwards = order[::-1]
        damped = moments[np.ix_(backwards, backwards)] / unit
        own = max(OWN_DAMPING, len(moments) / tokens)
        common = max(float(np.median(diagonal)), 1e-6)
        damped[np.diag_indices_from(damped)] += own * diagonal[backwards] + COMMON_DAMPING * common
        upper = np.ascontiguousarray(np.linalg.cholesky(damped)[::-1, ::-1])
        blocks = [upper[at : at + block, at : at + block] for at in range(0, len(upper), block)]
        return cls(order, upper, np.linalg.inv(blocks).astype(np.float32), unit)

    def solve(self, rows: Floats) -> Floats:
        """The rows times the inverse of the damped moments, by substitution in R and then in Rᵀ."""
        block = self.inverses.shape[1]
        columns = rows.T[self.order] / np.float32(self.unit)
        starts = range(0, len(columns), block)
        for start in reversed(starts):
            here, later = slice(start, start + block), slice(start + block, None)
            rest = columns[here] - self.upper[here, later] @ columns[later]
            columns[here] = self.inverses[start // block] @ rest
        for start in starts:
            here = slice(start, start + block)
            rest = columns[here] - self.upper[:start, here].T @ columns[:start]
            columns[here] = self.inverses[start // block].T @ rest
        return columns[np.argsort(self.order)].T


def grouping(tensor_type: str) -> tuple[int, int]:
    """The weights of a block, and its groups. Types with the same can share a `Factor`."""
    return block_weights(tensor_type), LAYOUTS[tensor_type].groups if tensor_type in LAYOUTS else 1


def _heaviest_first(diagonal: Floats) -> NDArray[np.intp]:
    """The axes are blocks, groups and columns. Early columns have the most others to make up for them."""
    columns = np.arange(diagonal.size).reshape(diagonal.shape)
    columns = np.take_along_axis(columns, np.argsort(-diagonal, axis=2, kind="stable"), axis=2)
    by_group = np.argsort(-diagonal.sum(axis=2), axis=1, kind="stable")
    columns = np.take_along_axis(columns, by_group[..., None], axis=1)
    return columns[np.argsort(-diagonal.sum(axis=(1, 2)), kind="stable")].reshape(-1)


def round_rows(tensor_type: str, rows: Floats, factor: Factor, quantizer: Quantizer) -> Bytes:
    block = block_weights(tensor_type)
    count = len(rows)
    # In the factor's order, and a column to a row. Each block's weights become its errors.
    errors = np.ascontiguousarray(rows.T[factor.order])
    data = np.empty((count, rows.shape[1] // block, byte_count(tensor_type, block)), np.uint8)
    for start in range(0, rows.shape[1], block):
        here = slice(start, start + block)
        upper, within = factor.upper[here, here], factor.order[here] % block
        carried = factor.upper[:start, here].T @ errors[:start]
        wanted = errors[here] + factor.inverses[start // block].T @ carried
        natural = np.argsort(within)
        importance = np.square(upper.diagonal())[natural]
        blocks = quantizer(
            tensor_type, np.ascontiguousarray(wanted[natural].T), importance / importance.mean()
        )
        blocks = blocks.reshape(count, -1)
        if tensor_type in LAYOUTS:
            blocks = _rounded_in_turn(tensor_type, blocks, wanted, upper, within)
        data[:, factor.order[start] // block] = blocks
        errors[here] -= _decoded(tensor_type, blocks).T[within]
    return data.reshape(-1)


def _rounded_in_turn(
    tensor_type: str, blocks: Bytes, wanted: Floats, upper: Floats, within: NDArray[np.intp]
) -> Bytes:
    """ggml's `blocks` with new levels, and with the scale near ggml's that suits each group best."""
    from .kernels.feedback import ROWS_AT_ONCE, round_block

    layout, (size, count) = LAYOUTS[tensor_type], wanted.shape
    groups = within[:: size // layout.groups] // (size // layout.groups)
    stored, steps = _scales_to_try(layout, blocks)
    least = np.zeros((layout.groups, count), np.float32)
    if layout.affine:
        at_bottom = with_numbers(blocks, layout.levels, np.zeros((count, size), np.uint8))
        least = _decoded(tensor_type, at_bottom).T[:: size // layout.groups]

    def padded(array: Floats) -> Floats:
        spare = -count % ROWS_AT_ONCE
        if spare:
            return np.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, spare)])
        return array

    diagonal = upper.diagonal()
    values = np.array(layout.values, np.float32)
    levels, chosen = round_block(
        padded(wanted),
        upper / diagonal,
        np.square(diagonal),
        padded(steps[groups]),
        padded(least[groups]),
        values,
    )
    best = np.take_along_axis(stored, chosen[np.argsort(groups), None, :count], axis=1)[:, 0].T
    blocks = with_numbers(blocks, layout.levels, levels[np.argsort(within), :count].T, layout.signed_levels)
    if layout.scales is not None:
        return with_numbers(blocks, layout.scales, best, layout.signed_scales)
    blocks[:, layout.unit : layout.unit + 2] = np.ascontiguousarray(best).view(np.uint8)
    return blocks


def _scales_to_try(layout: BlockLayout, blocks: Bytes) -> tuple[NDArray[Any], Floats]:
    """By group, trial and row: each scale as it is stored, and the step that it gives."""
    unit = blocks[:, layout.unit : layout.unit + 2].copy().view(np.float16)[:, 0].astype(np.float32)
    factors = np.array(SCALE_FACTORS if layout.affine else SCALE_FACTORS + MIRRORED_FACTORS, np.float32)[
        :, None
    ]
    if layout.scales is None:
        units = (unit * factors).clip(-LARGEST_UNIT, LARGEST_UNIT).astype(np.float16)[None]
        return units, units.astype(np.float32)
    own = read_numbers(blocks, layout.scales, layout.signed_scales).T.astype(np.float32) - layout.scale_zero
    numbers = np.rint(own[:, None] * factors + layout.scale_zero).clip(0, 2 ** layout.scales.shape[1] - 1)
    return numbers.astype(np.uint8), (numbers - layout.scale_zero) * unit


def _decoded(tensor_type: str, blocks: Bytes) -> Floats:
    return ggml.dequantize(tensor_type, ggml.as_bytes(blocks)).reshape(len(blocks), -1)

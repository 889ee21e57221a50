"""Error-compensating rounding of one matrix: what one block gets wrong, the later blocks make up for.

With the inputs' second moments H = R Rᵀ for an upper triangular R, the error e of a row costs |Rᵀe|². Each
term of that holds only the errors of earlier columns, so the columns can be rounded in turn.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ...formats.tensor_types import block_weights, byte_count
from ...runtime import ggml
from ...runtime.ggml import Bytes, Floats
from .block_layouts import LAYOUTS, BlockLayout
from .encode import Quantizer

# Without damping, the calibration text would be overfitted. It is a share of the diagonal's median, which
# grows with the columns that each token has to tell about.
LEAST_DAMPING, DAMPING_A_COLUMN = 0.1, 2
# These only keep the factoring in 32 bits safe: a share of each entry, and the least median over the mean.
OWN_DAMPING, LEAST_MEDIAN = 1e-3, 1e-3
# The sizes of the groups that share a scale, in any type.
GROUP_SIZES = (32, 16)
# Factoring goes in tiles of a fixed size, so that its result does not depend on the number of threads.
TILE = 512
# So many rows stay in the processor's cache.
REORDERED_ROWS = 32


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
    def of(cls, moments: Floats, block: int, tokens: int, threads: int = 1) -> Self:
        """For every type with blocks of this size."""
        unit = float(moments.diagonal().mean())
        diagonal = moments.diagonal() / unit
        order = _heaviest_first(diagonal, (block, *GROUP_SIZES))
        upper = _reordered(moments, order, unit, threads)
        median = max(float(np.median(diagonal)), LEAST_MEDIAN)
        damping = median * (LEAST_DAMPING + DAMPING_A_COLUMN * len(moments) / tokens)
        upper[np.diag_indices_from(upper)] += OWN_DAMPING * diagonal[order] + damping
        _factorize(upper, threads)
        blocks = [upper[at : at + block, at : at + block] for at in range(0, len(upper), block)]
        return cls(order, upper, np.stack([_inverse(each) for each in blocks]), unit)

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


def _heaviest_first(diagonal: Floats, sizes: tuple[int, ...]) -> NDArray[np.intp]:
    """Early columns have the most others to make up for them. Runs of these `sizes` stay together."""
    columns = np.arange(len(diagonal))
    keys: list[NDArray[Any]] = [-diagonal]
    for size in reversed(sizes):
        keys += [columns // size, -diagonal.reshape(-1, size).sum(axis=1).repeat(size)]
    return np.lexsort(keys)


def _reordered(moments: Floats, order: NDArray[np.intp], unit: float, threads: int) -> Floats:
    result = np.empty_like(moments)

    def fill(top: int) -> None:
        rows = slice(top, top + REORDERED_ROWS)
        np.divide(moments[order[rows]].take(order, axis=1), unit, out=result[rows])

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(fill, range(0, len(order), REORDERED_ROWS)))
    return result


def _factorize(matrix: Floats, threads: int) -> None:
    """Turns it into R, from its last columns to its first. numpy's own would take 64 bits and one thread."""

    def fill(here: slice, inverse: Floats, top: int) -> None:
        rows, later = slice(top, top + TILE), slice(here.stop, None)
        matrix[rows, here] = (matrix[rows, here] - matrix[rows, later] @ matrix[here, later].T) @ inverse.T

    with ThreadPoolExecutor(threads) as pool:
        for start in reversed(range(0, len(matrix), TILE)):
            here = slice(start, start + TILE)
            done = matrix[here, here.stop :]
            rest = matrix[here, here] - done @ done.T
            matrix[here, here] = np.linalg.cholesky(rest[::-1, ::-1])[::-1, ::-1]
            matrix[here, :start] = 0
            if start:
                list(pool.map(partial(fill, here, _inverse(matrix[here, here])), range(0, start, TILE)))


def _inverse(upper: Floats) -> Floats:
    """By halves, since numpy's own does not know that it is triangular."""
    half = len(upper) // 2
    if half < min(GROUP_SIZES) * 2:
        return np.linalg.inv(upper).astype(np.float32)
    inverse = np.zeros_like(upper)
    first = inverse[:half, :half] = _inverse(upper[:half, :half])
    second = inverse[half:, half:] = _inverse(upper[half:, half:])
    inverse[:half, half:] = -first @ upper[:half, half:] @ second
    return inverse


def round_rows(
    tensor_type: str, rows: Floats, factor: Factor, quantizer: Quantizer, thorough: bool = False
) -> Bytes:
    """A `thorough` search for the scales takes several times as long, for some 4% less error."""
    from .kernels.lanes import LANES

    block, (count, width) = block_weights(tensor_type), rows.shape
    # In the factor's order, and a column to a row. Each block's weights become its errors.
    errors = np.zeros((width, count + -count % LANES), np.float32)
    places = np.argsort(factor.order)
    for top in range(0, count, LANES):  # A few rows at a time stay in the processor's cache.
        errors[places, top : min(count, top + LANES)] = rows[top : top + LANES].T
    data = np.empty((count, width // block, byte_count(tensor_type, block)), np.uint8)
    for start in range(0, width, block):
        here = slice(start, start + block)
        upper, within = factor.upper[here, here], factor.order[here] % block
        carried = factor.upper[:start, here].T @ errors[:start]
        if tensor_type in LAYOUTS:
            blocks = _round_columns(LAYOUTS[tensor_type], errors[here], carried, upper, within, thorough)
        else:
            # The types with codebooks take a block at a time, as ggml would round it.
            wanted = errors[here] + factor.inverses[start // block].T @ carried
            natural, costs = np.argsort(within), np.square(upper.diagonal())
            blocks = quantizer(tensor_type, wanted[natural].T.copy(), costs[natural] / costs.mean())
            errors[here] -= ggml.dequantize(tensor_type, blocks).reshape(-1, block).T[within]
        data[:, factor.order[start] // block] = blocks.reshape(errors.shape[1], -1)[:count]
    return data.reshape(-1)


def _round_columns(
    layout: BlockLayout,
    errors: Floats,
    carried: Floats,
    upper: Floats,
    order: NDArray[np.intp],
    thorough: bool,
) -> Bytes:
    """One block of each row. `errors` come as the weights. Each row keeps the attempt that costs it least."""
    from .kernels.feedback import round_block, searches

    diagonal = upper.diagonal()
    aims, carry = carried / diagonal[:, None], upper.T / diagonal[:, None]
    attempt = partial(round_block, layout, carried=aims, carry=carry, costs=np.square(diagonal), order=order)
    all_trials = searches(layout, thorough)
    if len(all_trials) == 1:
        return attempt(errors, trials=all_trials[0])
    tried = np.stack([errors] * len(all_trials))
    blocks = np.stack([attempt(own, trials=trials) for own, trials in zip(tried, all_trials, strict=True)])
    best = np.square(upper.T @ tried + carried).sum(axis=1).argmin(axis=0)
    errors[...] = np.take_along_axis(tried, best[None, None], axis=0)[0]
    kept: Bytes = blocks[best, np.arange(len(best))]
    return kept

"""The two kinds of product that take most of calibration's time, and how the CPU computes them."""

from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import AbstractContextManager, contextmanager
from typing import Protocol

import numpy as np

from .ggml import Floats

# Products are summed in tiles of a fixed size, so that they do not depend on the number of threads.
TILE = 512

# Takes the inputs X, and a contiguous array that gets X Wᵀ.
Multiply = Callable[[Floats, Floats], object]


class Multiplier(Protocol):
    def holding(self, weights: Floats) -> AbstractContextManager[Multiply]:
        """Inside the block, any thread may multiply with these weights."""

    def cross_products(self, left: Floats, right: Floats) -> Floats:
        """LᵀR."""


class CpuMultiplier:
    """numpy's BLAS multiplies up to twice as fast as ggml does on the CPU."""

    def __init__(self, pool: Executor) -> None:
        self._pool = pool

    @contextmanager
    def holding(self, weights: Floats) -> Iterator[Multiply]:
        yield lambda inputs, result: np.matmul(inputs, weights.T, out=result)

    def cross_products(self, left: Floats, right: Floats) -> Floats:
        """Of a symmetric one only half is computed."""
        result = np.empty((left.shape[1], right.shape[1]), np.float32)

        def fill(corner: tuple[int, int]) -> None:
            rows, columns = (slice(start, start + TILE) for start in corner)
            result[rows, columns] = left[:, rows].T @ right[:, columns]
            if left is right and rows != columns:
                result[columns, rows] = result[rows, columns].T

        corners = []
        for top in range(0, result.shape[0], TILE):
            corners += [(top, start) for start in range(top if left is right else 0, result.shape[1], TILE)]
        list(self._pool.map(fill, corners))
        return result

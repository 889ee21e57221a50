"""Tensors that are read a few rows at a time, and the ways to rearrange them without reading."""

import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ...formats.mapped import RowReader

Array = NDArray[Any]

# Every other row is cheaper to read in one piece than row by row.
LARGEST_STEP_IN_ONE_READ = 2


@dataclass(frozen=True, eq=False, slots=True)
class Lazy:
    """A row is the last axis, and a matrix the last two. `read(start, stop)` gives any range of rows.

    `packed` has the same rows as the bytes of a GGUF type, as long as rows stay whole and unchanged. That is
    `grid_type`, which a file may choose; or else MXFP4, which every file keeps.
    """

    shape: tuple[int, ...]
    derivation: str
    read: RowReader
    packed: "Lazy | None" = None
    grid_type: str | None = None

    @property
    def height(self) -> int:
        """The rows of one matrix."""
        return self.shape[-2] if len(self.shape) > 1 else 1

    def whole(self) -> Array:
        """For small tensors."""
        return self.read(0, math.prod(self.shape[:-1])).reshape(self.shape)

    def apply(self, label: str, function: Callable[[Array], Array]) -> "Lazy":
        """An element-wise function, in float32."""
        return Lazy(
            self.shape,
            f"{self.derivation}, {label}",
            lambda start, stop: function(self.read(start, stop).astype(np.float32)),
        )

    def plus(self, offset: float) -> "Lazy":
        if offset:
            return self.apply(f"plus {offset:g}", lambda values: values + np.float32(offset))
        return self

    def times(self, factors: ArrayLike) -> "Lazy":
        """One factor for all, or one for each output: a matrix's row, or a vector's element."""
        scale = np.asarray(factors, np.float32)
        if np.all(scale == 1):
            return self
        label = "times " + " or ".join(f"{factor:.9g}" for factor in np.unique(scale))
        if scale.ndim == 0 or len(self.shape) == 1:
            return self.apply(label, lambda values: values * scale)

        def read(start: int, stop: int) -> Array:
            return (
                self.read(start, stop).astype(np.float32) * scale[np.arange(start, stop) % self.height, None]
            )

        return Lazy(self.shape, f"{self.derivation}, {label}", read)

    def outputs(self, order: Sequence[int] | Array, label: str) -> "Lazy":
        """These rows of each matrix, or these elements of a vector, in this order."""
        if len(self.shape) == 1:
            return self.columns(order, label)
        index = np.asarray(order)

        def read(start: int, stop: int) -> Array:
            matrix, row = np.divmod(np.arange(start, stop), len(index))
            return self._gather(matrix * self.height + index[row])

        shape = (*self.shape[:-2], len(index), self.shape[-1])
        packed = self.packed and self.packed.outputs(order, label)
        return Lazy(shape, f"{self.derivation}, {label}", read, packed, self.grid_type)

    def columns(self, order: Sequence[int] | Array, label: str) -> "Lazy":
        index = np.asarray(order)
        return Lazy(
            (*self.shape[:-1], len(index)),
            f"{self.derivation}, {label}",
            lambda start, stop: self.read(start, stop).take(index, axis=1),
        )

    def matrix(self, number: int) -> "Lazy":
        """One of a stack."""
        first = number * self.height
        return Lazy(
            self.shape[-2:],
            f"{self.derivation}, matrix {number}",
            lambda start, stop: self.read(first + start, first + stop),
        )

    def followed_by(self, *others: "Lazy") -> "Lazy":
        """Matrices of one width, one below the other."""
        parts = (self, *others)
        ends = np.cumsum([part.height for part in parts]).tolist()

        def read(start: int, stop: int) -> Array:
            pieces = []
            for part, end in zip(parts, ends, strict=True):
                first = end - part.height
                if first < stop and start < end:
                    pieces.append(part.read(max(start, first) - first, min(stop, end) - first))
            return _joined(pieces)

        return Lazy((ends[-1], self.shape[-1]), f"{self.derivation} to {parts[-1].derivation}, joined", read)

    def beside(self, other: "Lazy") -> "Lazy":
        """Matrices of one height, side by side."""

        def read(start: int, stop: int) -> Array:
            return np.hstack([part.read(start, stop) for part in (self, other)], dtype=np.float32)

        shape = (self.height, self.shape[-1] + other.shape[-1])
        return Lazy(shape, f"{self.derivation} beside {other.derivation}", read)

    def reshaped(self, *shape: int) -> "Lazy":
        old, new = self.shape[-1], shape[-1]

        def read(start: int, stop: int) -> Array:
            first, skipped = divmod(start * new, old)
            values = self.read(first, math.ceil(stop * new / old)).reshape(-1)
            return values[skipped : skipped + (stop - start) * new].reshape(-1, new)

        return Lazy(shape, self.derivation, read)

    def transposed(self) -> "Lazy":
        """Each matrix is read once, whole, and kept while its chunks are asked for."""
        *outer, height, width = self.shape

        def part(matrix: int, start: int, stop: int) -> Array:
            with _matrix_lock:
                values = _whole_matrix(self, matrix)
            return np.ascontiguousarray(values[:, start:stop].T)

        return Lazy((*outer, width, height), f"{self.derivation}, transposed", _by_matrix(width, part))

    def _gather(self, rows: Array) -> Array:
        if np.all(np.diff(rows) == 1):
            return self.read(int(rows[0]), int(rows[-1]) + 1)
        wanted = np.unique(rows)
        runs = np.split(wanted, np.flatnonzero(np.diff(wanted) > LARGEST_STEP_IN_ONE_READ) + 1)
        parts = [self.read(int(run[0]), int(run[-1]) + 1)[run - run[0]] for run in runs]
        return _joined(parts)[np.searchsorted(wanted, rows)]


def stacked(count: int, matrix: Callable[[int], Lazy]) -> Lazy:
    """Matrices of one shape, along a new first axis. None is kept: a model can have 70,000 of them."""
    (first, *others), packings = zip(
        *((m.derivation, (m.grid_type, bool(m.packed))) for m in map(matrix, range(count))), strict=True
    )
    shape = matrix(0).shape
    derivation = f"{' to '.join([first, *others[-1:]])}, stacked"
    read = _by_matrix(shape[-2], lambda n, start, stop: matrix(n).read(start, stop))
    if not matrix(0).packed or len(set(packings)) > 1:
        return Lazy((count, *shape), derivation, read)
    packed = stacked(count, lambda n: cast(Lazy, matrix(n).packed))
    return Lazy((count, *shape), derivation, read, packed, matrix(0).grid_type)


def computed(values: ArrayLike, label: str) -> Lazy:
    """A vector that follows from the config."""
    row = np.asarray(values, np.float32).reshape(1, -1)
    return Lazy((row.size,), label, lambda start, stop: row[start:stop])


def zeros(*shape: int) -> Lazy:
    """For a tensor that llama.cpp needs, and that the source does without."""
    return Lazy(shape, "zeros", lambda start, stop: np.zeros((stop - start, shape[-1]), np.float32))


def _by_matrix(height: int, part: Callable[[int, int, int], Array]) -> RowReader:
    def read(start: int, stop: int) -> Array:
        matrices = range(start // height, math.ceil(stop / height))
        return _joined(
            [part(n, max(start - n * height, 0), min(stop - n * height, height)) for n in matrices]
        )

    return read


def _joined(parts: list[Array]) -> Array:
    if len({part.dtype for part in parts}) > 1:
        parts = [part.astype(np.float32) for part in parts]
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


_matrix_lock = threading.RLock()  # A pickle may store by columns what the architecture then transposes.


@lru_cache(maxsize=2)  # Threads take chunks in order, so they straddle at most one boundary.
def _whole_matrix(tensor: Lazy, matrix: int) -> Array:
    return tensor.read(matrix * tensor.height, (matrix + 1) * tensor.height)

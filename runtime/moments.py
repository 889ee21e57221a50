"""A whole calibration text goes through the model a weight at a time. For use in a child process.

All chunks wait at the same weight, so the moments of its inputs are summed in one go, used and forgotten.
With `twins`, each chunk runs a second time beside the first, through the weights as they have been rounded.
"""

from collections import deque
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from ..core.source import read_range
from ..formats.imatrix import Activations
from ..formats.moments import Drift, Moments
from . import ggml
from .ggml import Floats
from .gpu import GpuMultiplier
from .graph import Product
from .importance import SquareSums, as_chunk, loaded_model, squares_of
from .multiplier import CpuMultiplier, Multiplier
from .residual import Residual
from .stepping import SteppedChunk
from .survey import Stop

# One chunk in so many is held out, to show whether the rounding gains on text that it has not seen.
HELD_OUT_EVERY = 16
# Every later token attends to the first, so an error there costs far more than in any other.
FIRST_TOKEN_WEIGHT = 64
# Each token's input counts at unit length, or a few huge ones would decide. One that is this much shorter
# than the median is lengthened no further.
SHORTEST_INPUT = 0.25
# An expert with fewer held-out tokens of its own is judged on its layer's.
FEWEST_HELD_OUT = 16


@dataclass(frozen=True)
class Twins:
    """With an `embeddings_type`, they start from the embeddings as ggml rounds them to it."""

    embeddings_type: str | None


class _Pass:
    def __init__(
        self, chunks: Sequence[Sequence[int]], names: Collection[str], threads: int, twins: Twins | None
    ) -> None:
        self.pool = ThreadPoolExecutor(threads)
        self.multiplier: Multiplier = CpuMultiplier(self.pool)
        self.squares = SquareSums()
        threads_each = max(1, threads // len(chunks))
        self.floats: list[SteppedChunk] = []
        self.twins: list[SteppedChunk] = []
        for ids in map(as_chunk, chunks):
            new_chunk = partial(SteppedChunk, loaded_model(), ids, names, threads_each)
            self.floats.append(new_chunk())
            if twins:
                self.twins.append(new_chunk(multiplies=False, embeddings_type=twins.embeddings_type))
        numbers = range(len(chunks))
        self.held_out = list(numbers[HELD_OUT_EVERY // 2 :: HELD_OUT_EVERY] or numbers[1:][-1:])
        self.seen = [number for number in numbers if number not in self.held_out]
        self.of_floats: list[Product] = []
        # The twins' if there are any, since those are the inputs that the rounded weight will get.
        self.products: list[Product] = []
        self.of_layer: Moments | None = None
        self.later_stops = deque(self.floats[0].stops)
        self.residual: Residual | None = None

    def advance(self) -> Activations:
        def advance_float(chunk: SteppedChunk) -> tuple[Product, Activations]:
            product = chunk.advance()
            return product, squares_of(product)

        self.of_floats, self.of_layer = [], None
        for product, squares in self.pool.map(advance_float, self.floats):
            self.of_floats.append(product)
            self.squares.add(product.name, squares)
        stop = self.later_stops.popleft()
        self.residual = None
        if stop.has_plain_weight and self.later_stops:
            self.multiply(self.of_floats, self.of_floats[0].plain_weight)
            self.residual = stop.residual
        self.products = list(self.pool.map(SteppedChunk.advance, self.twins)) or self.of_floats
        return self.squares.of(self.products[0].name)

    def moments(self, matrix: int) -> Moments:
        inputs = [product.inputs(matrix) for product in self.products]
        if self.products[0].is_routed:
            return self._of_expert(inputs)
        factors = self._token_factors(inputs)
        seen, held_out = self._split(inputs, factors)
        drift = self._drift(matrix, inputs, factors, seen) if self.twins else None
        return Moments(self.multiplier.cross_products(seen, seen), len(seen), held_out, drift)

    def multiply(self, products: Sequence[Product], weights_of: Callable[[int], Floats]) -> None:
        """Threads share out the chunks or, since an expert gets few rows of each chunk, the experts."""

        def of_matrix(matrix: int) -> None:
            by_chunk = [product.inputs(matrix) for product in products]
            inputs = np.concatenate(by_chunk)
            if not len(inputs):
                return
            weights = weights_of(matrix)
            results = np.empty((len(inputs), len(weights)), np.float32)
            with self.multiplier.holding(weights) as multiply:
                multiply(inputs, results)
            ends = np.cumsum([len(rows) for rows in by_chunk])
            for product, rows in zip(products, np.split(results, ends[:-1]), strict=True):
                product.set_result(matrix, rows)

        first = products[0]
        if first.is_routed or first.matrices > 1:
            list(self.pool.map(of_matrix, range(first.matrices)))
            return
        with self.multiplier.holding(weights_of(0)) as multiply:
            list(self.pool.map(lambda each: multiply(each.inputs(0), each.result_rows()), products))

    def _of_expert(self, inputs: Sequence[Floats]) -> Moments:
        """Where experts share their inputs, the layer's moments count as one more token for each column."""
        own = self._plain_moments(inputs)
        shared = [rows for product in self.products if (rows := product.shared_inputs) is not None]
        if not shared:
            return own
        layer = self.of_layer = self.of_layer or self._plain_moments(shared)
        width = len(own.products)
        products = own.products + layer.products * np.float32(width / layer.tokens)
        held_out = own.held_out if len(own.held_out) >= FEWEST_HELD_OUT else layer.held_out
        return Moments(products, own.tokens + width, held_out)

    def _plain_moments(self, inputs: Sequence[Floats]) -> Moments:
        """Of rows that are not whole chunks, and so have no first token."""
        factors = self._to_unit_length(inputs)
        seen, held_out = self._split(inputs, factors)
        return Moments(self.multiplier.cross_products(seen, seen), len(seen), held_out)

    def _drift(self, matrix: int, inputs: Sequence[Floats], factors: Sequence[Floats], seen: Floats) -> Drift:
        if self.residual:
            by_chunk = self._shortfalls(self.residual)
        else:
            exact = [product.inputs(matrix) for product in self.of_floats]
            by_chunk = list(self.pool.map(np.subtract, exact, inputs))
        for of_chunk in by_chunk:
            # The first token's activations are so huge that making up for them would ruin the others.
            of_chunk[0] = 0
        differences, held_out = self._split(by_chunk, factors)
        return Drift(self.multiplier.cross_products(differences, seen), held_out, bool(self.residual))

    def _shortfalls(self, residual: Residual) -> list[Floats]:
        """What each twin's results would lack if this weight were not rounded."""

        def of_chunk(number: int) -> Floats:
            streams = [chunks[number].rows_at(residual.place) for chunks in (self.floats, self.twins)]
            exact, rounded = self.of_floats[number].result_rows(), self.products[number].result_rows()
            return residual.shortfall(exact, rounded, np.subtract(*streams))

        self.multiply(self.products, self.of_floats[0].plain_weight)
        return list(self.pool.map(of_chunk, range(len(self.twins))))

    def _token_factors(self, inputs: Sequence[Floats]) -> list[Floats]:
        """First tokens are often all the same, so they count for nothing among those that are held out."""
        factors = self._to_unit_length(inputs)
        for number, of_chunk in enumerate(factors):
            of_chunk[0] *= FIRST_TOKEN_WEIGHT**0.5 * (number in self.seen)
        return factors

    def _split(self, by_chunk: Sequence[Floats], factors: Sequence[Floats]) -> tuple[Floats, Floats]:
        """The rows to sum over, and those that are held out."""
        return self._scaled(by_chunk, factors, self.seen), self._scaled(by_chunk, factors, self.held_out)

    def _to_unit_length(self, by_chunk: Sequence[Floats]) -> list[Floats]:
        """A factor for each row."""
        lengths = list(self.pool.map(lambda rows: np.sqrt(np.vecdot(rows, rows)), by_chunk))
        joined = np.concatenate(lengths)
        shortest = SHORTEST_INPUT * float(np.median(joined[joined > 0])) if joined.any() else 1
        return [1 / np.maximum(of_chunk, shortest) for of_chunk in lengths]

    def _scaled(
        self, by_chunk: Sequence[Floats], factors: Sequence[Floats], numbers: Sequence[int]
    ) -> Floats:
        """The rows of the chunks with these numbers, each times its factor."""
        counts = [len(by_chunk[number]) for number in numbers]
        joined = np.empty((sum(counts), by_chunk[0].shape[1]), np.float32)

        def fill(number: int, part: Floats) -> None:
            np.multiply(by_chunk[number], factors[number][:, None], out=part)

        list(self.pool.map(fill, numbers, np.split(joined, np.cumsum(counts, dtype=int)[:-1])))
        return joined


_pass: _Pass


def start(
    chunks: Sequence[Sequence[int]], names: Collection[str], threads: int, twins: Twins | None
) -> list[Stop]:
    """With the model that `importance` has loaded. Each call of `advance` reaches the next of these stops."""
    global _pass
    _pass = _Pass(chunks, set(names), threads, twins)
    return _pass.floats[0].stops


def use_gpu(name: str) -> bool:
    """Whether it has room. The last weight, which is mostly the head, is never multiplied."""
    *multiplied, last = _pass.floats[0].stops
    shapes = {(1, last.shape[1]), *(stop.shape for stop in multiplied)}
    try:
        _pass.multiplier = GpuMultiplier(name, shapes)
    except MemoryError:
        return False
    return True


def advance() -> Activations:
    """Returns the squares of the float model's inputs there."""
    return _pass.advance()


def moments(matrix: int) -> Moments:
    return _pass.moments(matrix)


def multiply_twins(path: Path, tensor_type: str) -> None:
    """The twins go on with the weight in this file, which holds its rounded blocks and nothing else."""
    first = _pass.products[0]
    size = path.stat().st_size // first.matrices

    def weights_of(matrix: int) -> Floats:
        blocks = np.frombuffer(read_range(path, matrix * size, size), np.uint8)
        return ggml.dequantize(tensor_type, blocks).reshape(-1, first.width)

    _pass.multiply(_pass.products, weights_of)

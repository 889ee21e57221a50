"""A tensor with what an adapter adds to it, a few rows at a time."""

from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np

from ...core.errors import SourceError
from ...formats.mapped import CHUNK_WEIGHTS
from .lazy import Array, Lazy


def are_equal(one: Lazy, other: Lazy) -> bool:
    return one.shape == other.shape and all(
        np.array_equal(one.read(*span), other.read(*span)) for span in _spans(one)
    )


def _spans(matrix: Lazy) -> Iterator[tuple[int, int]]:
    stride = max(1, CHUNK_WEIGHTS // max(1, matrix.shape[-1]))
    return ((start, min(start + stride, matrix.height)) for start in range(0, matrix.height, stride))


def misfit(tensor: Lazy, part: Lazy) -> SourceError:
    return SourceError(
        f"The adapter's {part.derivation:.200} has the shape {part.shape}, "
        f"which does not fit the base's {tensor.shape}.",
        "It was trained on another model: name that with --base. If it added tokens, "
        "save it with save_embedding_layers=True.",
    )


def with_rows(tensor: Lazy, ids: Sequence[int], rows: Lazy) -> Lazy:
    """Despite their name in peft, trained rows replace the base's. Some may be new."""
    height = max(tensor.height, 1 + max(ids, default=0))
    if rows.shape != (len(ids), tensor.shape[-1]) or not set(ids).issuperset(range(tensor.height, height)):
        raise misfit(tensor, rows)

    def read(start: int, stop: int) -> Array:
        values = np.empty((stop - start, tensor.shape[-1]), np.float32)
        last = min(stop, tensor.height)
        if last > start:
            values[: last - start] = tensor.read(start, last)
        for number, token in enumerate(ids):
            if start <= token < stop:
                values[token - start] = rows.read(number, number + 1)
        return values

    return Lazy((height, tensor.shape[-1]), f"{tensor.derivation}, with trained rows", read)


def with_lora(
    tensor: Lazy, first: Lazy, second: Lazy, scaling: float, magnitudes: Lazy | None, transposed: bool
) -> Lazy:
    """W + scaling·B·A. DoRA then sets the length of each output's weights."""
    outputs, inputs = (
        (tensor.shape[::-1] if transposed else tensor.shape)[-2:] if len(tensor.shape) == 2 else (0, 0)
    )
    rank = first.shape[0]
    for part, shape in ((first, (rank, inputs)), (second, (outputs, rank)), (magnitudes, (outputs,))):
        if part and part.shape != shape:
            raise misfit(tensor, part)

    def summed(start: int, stop: int) -> Array:
        if transposed:
            left = first.whole()[:, start:stop].T
            right = second.whole().T
        else:
            left = second.read(start, stop)
            right = first.whole()
        values: Array = (left.astype(np.float32) * np.float32(scaling)) @ right.astype(np.float32)
        values += tensor.read(start, stop).astype(np.float32, copy=False)
        return values

    @cache
    def column_lengths() -> Array:
        lengths: Array = np.sqrt(sum(np.square(summed(*span)).sum(axis=0) for span in _spans(tensor)))
        return lengths

    def read(start: int, stop: int) -> Array:
        values = summed(start, stop)
        if magnitudes and transposed:
            values *= magnitudes.whole().astype(np.float32) / column_lengths()
        elif magnitudes:
            values *= (magnitudes.whole()[start:stop].astype(np.float32) / np.linalg.norm(values, axis=1))[
                :, None
            ]
        return values

    return Lazy(
        tensor.shape, f"{tensor.derivation}, with {'DoRA' if magnitudes else 'LoRA'} at {scaling:.9g}", read
    )


def factors_of_expert(first: Lazy, second: Lazy, expert: int, count: int) -> tuple[Lazy, Lazy]:
    """peft keeps an expert's rows of A together, and deals out the columns of B in turn."""
    rank = first.height // count
    return (
        first.outputs(range(expert * rank, (expert + 1) * rank), f"expert {expert}"),
        second.columns(range(expert, second.shape[-1], count), f"expert {expert}"),
    )

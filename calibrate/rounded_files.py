"""Rounding the tensors at which the calibration text waits, each to a file for every type that is wanted."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from ..convert.quantize.coverage import EXEMPT_TENSORS, is_usable
from ..convert.quantize.encode import checked_rows, require_finite
from ..convert.quantize.rounding import RoundedRows, Rounder
from ..core.child import Child
from ..core.files import writing
from ..formats.imatrix import Activations
from ..formats.mapped import MappedTensor
from ..formats.moments import Moments
from ..runtime import ggml, moments
from ..runtime.ggml import Floats

EMBEDDINGS = "token_embd.weight"
# One task rounds so many of the ranges of rows in which a tensor is read.
SPANS_AT_ONCE = 2

# By a tensor's name and then by type, the file that gets its blocks.
Paths = Mapping[str, Mapping[str, Path]]


@dataclass(frozen=True)
class Wanted:
    tensor: MappedTensor
    type: str
    path: Path


@dataclass(frozen=True)
class Part:
    """The rows from `start` to `stop` of a wanted file."""

    wanted: Wanted
    start: int
    stop: int
    rounded: RoundedRows


Task = Callable[[], Part]


def missing_files(tensors: Sequence[MappedTensor], paths: Paths) -> list[Wanted]:
    missing = []
    for tensor in tensors:
        for tensor_type, path in paths.get(tensor.name, {}).items():
            if not path.exists():
                missing.append(Wanted(tensor, tensor_type, path))
    return missing


def rounding_tasks(
    child: Child, missing: Sequence[Wanted], seen: Activations, make_rounder: Callable[[Moments], Rounder]
) -> Iterator[Task]:
    """An expert's moments are summed only when its tasks come near."""
    importance = seen.importance() if is_usable(seen, seen.sums.shape[1]) else None
    for matrix in range(len(seen.counts)):
        found = child.call(moments.moments, matrix)
        if any(wanted.tensor.name == EMBEDDINGS for wanted in missing):
            found = replace(found, drift=None)  # A head that is looked up too must stay near its own weights.
        rounder = make_rounder(found)
        for wanted in missing:
            tensor = wanted.tensor
            # As in llama-quantize, ggml's rounding of the head has no importance values.
            own = None if importance is None or tensor.name in EXEMPT_TENSORS else importance[matrix]
            if own is None and ggml.aborts_without_importance(wanted.type):
                own = np.ones(tensor.shape[-1], np.float32)
            spans = [span for span in tensor.chunks() if span[0] // tensor.rows_per_matrix == matrix]
            for first in range(0, len(spans), SPANS_AT_ONCE):
                yield partial(_round, rounder, wanted, spans[first : first + SPANS_AT_ONCE], own)


def _round(
    rounder: Rounder, wanted: Wanted, spans: Sequence[tuple[int, int]], importance: Floats | None
) -> Part:
    tensor, start, stop = wanted.tensor, spans[0][0], spans[-1][1]
    rows = np.concatenate([ggml.widen(checked_rows(tensor, span, [wanted.type])) for span in spans])
    rounded = rounder.round(wanted.type, rows, start % tensor.rows_per_matrix, importance)
    require_finite(tensor, wanted.type, rounded.data)
    return Part(wanted, start, stop, rounded)


def write_rounded(parts: Iterable[Part]) -> Counter[bool]:
    """Each file gets its name once it is whole. Returns the weights, by whether they are compensated."""
    weights: Counter[bool] = Counter()
    for part in parts:
        final = part.wanted.path
        path = final.with_name(f"{final.name}.partial")
        with writing(path), path.open("ab" if part.start else "wb") as file:
            file.write(part.rounded.data.data)
        if part.stop == part.wanted.tensor.rows:
            path.replace(final)
        weights[part.rounded.is_compensated] += part.rounded.weights
    return weights

"""A checkpoint as llama.cpp wants to see it: hyperparameters, and tensors that are read on demand."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from numpy.typing import NDArray

from .header import Metadata
from .report import Limit

CHUNK_WEIGHTS = 1 << 20

ModelKind = Literal["causal", "embedding", "reranker", "seq2seq"]
RowReader = Callable[[int, int], NDArray[Any]]


@dataclass(frozen=True)
class MappedTensor:
    """One GGUF tensor before quantization. `shape` is in numpy's order, and a row is its last axis.

    `read(start, stop)` gives those rows as a C-contiguous 2-D array of float32, float16 or bfloat16. It may
    be called from several threads, with the ranges of `chunks`, which are cut at multiples of `row_group`.

    `derivation` says which source tensors it comes from and what is done to them, with every number that
    is folded in. From the same weights, the same derivation gives the same values.

    `fixed_type` is the type in every output, where llama.cpp needs one (F32 for a convolution) or the source
    is stored in one (MXFP4). In the second case `read_packed` gives the rows' bytes in that type, and only
    an F32 output gets the decoded values.
    """

    name: str
    shape: tuple[int, ...]
    derivation: str
    read: RowReader
    row_group: int = 1
    fixed_type: str | None = None
    read_packed: RowReader | None = None

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def rows_per_matrix(self) -> int:
        return self.shape[-2] if len(self.shape) > 1 else 1

    def chunks(self) -> Iterator[tuple[int, int]]:
        """Row ranges of about `CHUNK_WEIGHTS` weights. None spans two experts."""
        stride = max(1, CHUNK_WEIGHTS // self.shape[-1] // self.row_group) * self.row_group
        for first in range(0, self.rows, self.rows_per_matrix):
            last = first + self.rows_per_matrix
            for start in range(first, last, stride):
                yield start, min(start + stride, last)


@dataclass(frozen=True)
class MappedModel:
    """`metadata` has `general.architecture` and all that the architecture adds, without the vocabulary.

    `weight_files` are the source files that `read` needs. `notes` tell the user what was chosen or left out.
    `limits` are the settings that llama.cpp will not honour.
    """

    kind: ModelKind
    metadata: Metadata
    tensors: tuple[MappedTensor, ...]
    embedding_rows: int
    weight_files: tuple[str, ...]
    notes: tuple[str, ...] = ()
    limits: tuple[Limit, ...] = ()

    @property
    def architecture(self) -> str:
        return str(self.metadata["general.architecture"].data)

"""One pass over a model that writes all of its files."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Literal

from ...core.events import step
from ...formats.header import Header, TensorInfo, aligned
from ...formats.imatrix import ImportanceMatrix
from ...formats.mapped import MappedModel, MappedTensor
from ...formats.quants import UNQUANTIZED
from ...formats.tensor_types import byte_count
from ...runtime import ggml
from ...runtime.ggml import Floats
from .coverage import coverage_notes, usable_importance
from .encode import Quantizer, encode_chunk
from .pool import run_in_order
from .sampled import SampledKernels
from .sink import Piece, Sink

COPY_BYTES = 4 << 20
# ggml has finished a smaller model before numba is imported.
KERNELS_FROM_WEIGHTS = 1 << 22
UNWEIGHED_TYPES = (*UNQUANTIZED, "Q8_0", "MXFP4")

Kernels = Literal["numba", "ggml"]
RangeReader = Callable[[int, int], bytes]


@dataclass(frozen=True)
class Written:
    sha256: Mapping[Path, str]
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Slot:
    """The place of one tensor in one file, and its bytes if they exist already."""

    sink: Sink
    info: TensorInfo
    existing: RangeReader | None

    def put(self, offset: int, piece: Piece) -> int:
        start, size = self.info.offset, self.info.size
        self.sink.put(start + offset, piece)
        if offset + len(piece) == size:
            self.sink.put(start + size, bytes(aligned(size, self.sink.header.alignment) - size))
        return len(piece)


def write_files(
    model: MappedModel,
    files: Mapping[Path, Header],
    *,
    threads: int,
    kernels: Kernels = "numba",
    imatrix: ImportanceMatrix | None = None,
    reuse: Mapping[tuple[Path, str], RangeReader] = MappingProxyType({}),
    title: str = "Writing tensors",
    hashed: bool = True,
) -> Written:
    """Write each header with its tensors, which are laid out in the model's order.

    Each chunk is read once, and quantized once for each type. `reuse[path, tensor name](offset, length)`
    gives bytes that exist already. After an error the files are incomplete: write them in a staging folder.
    """
    importance = usable_importance(model, imatrix) if imatrix else {}
    sinks = [Sink(path, header, hashed=hashed) for path, header in files.items()]
    slots = defaultdict(list)
    for sink in sinks:
        for info in sink.header.tensors:
            slots[info.name].append(_Slot(sink, info, reuse.get((sink.path, info.name))))
    infos = [info for header in files.values() for info in header.tensors]
    sampled = SampledKernels()
    quantizer = choose_quantizer(model, kernels, sampled)
    tasks = (
        task
        for tensor in model.tensors
        for task in _tasks(tensor, slots[tensor.name], importance.get(tensor.name), quantizer)
    )
    with step(title, sum(info.size for info in infos)) as advance:
        for size in run_in_order(tasks, threads):
            advance(size)
    weighed = dict.fromkeys(info.name for info in infos if info.type not in UNWEIGHED_TYPES)
    notes = (*sampled.finish(), *(coverage_notes(imatrix, importance, weighed) if imatrix else ()))
    return Written({sink.path: sink.finish() for sink in sinks}, notes)


def choose_quantizer(model: MappedModel, kernels: Kernels, sampled: SampledKernels) -> Quantizer:
    return sampled if uses_kernels(model, kernels) else ggml.quantize


def uses_kernels(model: MappedModel, kernels: Kernels) -> bool:
    return (
        kernels == "numba"
        and sum(math.prod(tensor.shape) for tensor in model.tensors) >= KERNELS_FROM_WEIGHTS
    )


def _tasks(
    tensor: MappedTensor, slots: Sequence[_Slot], importance: Floats | None, quantizer: Quantizer
) -> Iterator[Callable[[], int]]:
    """Each task returns the number of bytes that it wrote."""
    fresh = [slot for slot in slots if not slot.existing]
    types = dict.fromkeys(slot.info.type for slot in fresh)

    def compute(span: tuple[int, int]) -> int:
        encoded = encode_chunk(tensor, span, types, importance, quantizer)
        before = span[0] * tensor.shape[-1]
        return sum(
            slot.put(byte_count(slot.info.type, before), encoded[slot.info.type].data) for slot in fresh
        )

    def copy(slot: _Slot, read: RangeReader, offset: int) -> int:
        return slot.put(offset, read(offset, min(COPY_BYTES, slot.info.size - offset)))

    for slot in slots:
        if slot.existing:
            yield from (partial(copy, slot, slot.existing, at) for at in range(0, slot.info.size, COPY_BYTES))
    if fresh:
        yield from (partial(compute, span) for span in tensor.chunks())

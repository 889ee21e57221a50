"""Comparing every stored tensor with the mapped one."""

import math
import threading
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from ...convert.quantize.coverage import some_names
from ...convert.quantize.pool import run_in_order
from ...core.events import step
from ...formats.mapped import MappedModel, MappedTensor
from ...formats.output import Output, StoredTensor
from ...formats.report import Check
from ...runtime import ggml
from ...runtime.ggml import Floats
from .bounds import TYPICAL_ERROR, Difference, SourceRows

NAME = "read_back"
EMBEDDINGS, HEAD = "token_embd.weight", "output.weight"
FAULTS_SHOWN = 20


@dataclass
class _Tally:
    """What is known of one output so far, by tensor name."""

    output: Output
    faults: dict[str, str] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    energies: dict[str, float] = field(default_factory=lambda: defaultdict(float))


@dataclass(frozen=True)
class _Copy:
    """A stored tensor that should equal a mapped one. Findings about it go under `label`."""

    tally: _Tally
    tensor: StoredTensor
    label: str


class _Buffers(threading.local):
    """Each thread's arrays. New ones for every chunk would cost more in page faults than the arithmetic."""

    def __init__(self) -> None:
        self._arrays: dict[str, Floats] = {}

    def get(self, name: str, size: int) -> Floats:
        if name not in self._arrays or self._arrays[name].size < size:
            self._arrays[name] = np.empty(size, np.float32)
        return self._arrays[name]


def compare_tensors(model: MappedModel, outputs: Sequence[Output], threads: int) -> list[Check]:
    """One check for each output. The source is read once for all of them."""
    tallies = [_Tally(output) for output in outputs]
    mapped = {tensor.name: tensor for tensor in model.tensors}
    copies = defaultdict(list)
    for tally in tallies:
        for name, copy in _pair(mapped, tally):
            copies[name].append(copy)
    buffers = _Buffers()
    spans = [(tensor, span) for tensor in model.tensors if copies[tensor.name] for span in tensor.chunks()]
    tasks = (partial(_compare, tensor, span, copies[tensor.name], buffers) for tensor, span in spans)
    with step("Reading tensors back", len(spans)) as advance:
        for (tensor, (first, last)), found in zip(spans, run_in_order(tasks, threads), strict=True):
            for copy, difference in zip(copies[tensor.name], found, strict=True):
                copy.tally.errors[copy.label] += difference.error
                copy.tally.energies[copy.label] += difference.energy
                if difference.fault:
                    copy.tally.faults.setdefault(copy.label, f"rows {first} to {last - 1} {difference.fault}")
            advance(1)
    return [_verdict(tally) for tally in tallies]


def _pair(mapped: Mapping[str, MappedTensor], tally: _Tally) -> list[tuple[str, _Copy]]:
    stored, pairs = tally.output.tensors, []
    for name in {**mapped, **stored}:
        # Without a head llama.cpp uses the embeddings, and converters differ on writing a tied one.
        source, target = (
            EMBEDDINGS if name == HEAD and HEAD not in side else name for side in (mapped, stored)
        )
        if source not in mapped:
            tally.faults[name] = "the source has no such tensor"
        elif target not in stored:
            tally.faults[name] = "it is missing"
        elif not stored[target].has_shape(mapped[source].shape):
            tally.faults[name] = f"its shape is {stored[target].info.shape}, not {mapped[source].shape}"
        elif stored[target].info.type not in ("F32", *TYPICAL_ERROR):
            tally.faults[name] = f"its type is {stored[target].info.type}, which ggufpress cannot judge"
        else:
            label = name if name in stored else f"{name} (missing, so {EMBEDDINGS} stands in)"
            pairs.append((source, _Copy(tally, stored[target], label)))
    return pairs


def _compare(
    tensor: MappedTensor, span: tuple[int, int], copies: Sequence[_Copy], buffers: _Buffers
) -> list[Difference]:
    rows = tensor.read(*span)
    source = SourceRows(ggml.widen(rows, buffers.get("mapped", rows.size)))

    def difference(tensor_type: str, with_imatrix: bool, data: bytes) -> Difference:
        values = ggml.dequantize(tensor_type, np.frombuffer(data, np.uint8), buffers.get("stored", rows.size))
        if tensor_type == "F32" or (tensor.read_packed and tensor_type == tensor.fixed_type):
            return source.compare_exactly(values)
        return source.compare(tensor_type, values, with_imatrix)

    # Mixes share many tensors, and equal bytes need judging once.
    held = [
        (copy.tensor.info.type, copy.tally.output.with_imatrix, copy.tensor.read(*span)) for copy in copies
    ]
    found: list[Difference] = []
    for index, entry in enumerate(held):
        first = held.index(entry)
        found.append(found[first] if first < index else difference(*entry))
    return found


def _verdict(tally: _Tally) -> Check:
    output, count = tally.output, len(tally.output.tensors)
    if tally.faults:
        (name, fault), *others = tally.faults.items()
        also = f" Also wrong: {some_names([name for name, _ in others])}." if others else ""
        return Check(
            name=NAME,
            status="failed",
            summary=f"{output.quant} does not hold the source's weights. {name}: {fault}.{also}",
            files=output.names,
            figures={
                "tensors": count,
                "wrong_tensors": len(tally.faults),
                "faults": dict(list(tally.faults.items())[:FAULTS_SHOWN]),
            },
            effect="weights",
        )
    errors = {
        name: math.sqrt(tally.errors[name] / energy) if 0 < energy < math.inf else 0.0
        for name, energy in tally.energies.items()
    }
    worst = max(errors, key=errors.__getitem__)
    return Check(
        name=NAME,
        status="passed",
        summary=f"All {count:,} tensors of {output.quant} match the source as closely as their types allow.",
        files=output.names,
        figures={"tensors": count, "largest_relative_error": round(errors[worst], 6), "in_tensor": worst},
    )

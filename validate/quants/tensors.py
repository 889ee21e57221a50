"""Comparing every stored tensor with the mapped one."""

import math
import re
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import chain
from pathlib import Path

import numpy as np

from ...convert.quantize.coverage import some_names
from ...convert.quantize.pool import run_in_order
from ...convert.quantize.write import Kernels, uses_kernels
from ...core.events import step
from ...formats.mapped import MappedModel, MappedTensor
from ...formats.output import Output, StoredTensor
from ...formats.quants import UNQUANTIZED
from ...formats.report import Check
from ...runtime import ggml
from ...runtime.ggml import Floats
from ..effects import has_random_weights
from .bounds import TYPICAL_ERROR, WORST_ROWS, Difference, SourceRows
from .compensation import (
    Cancellation,
    Inputs,
    at_unit_length,
    errors_cancel,
    measure_cancellation,
    misplaced_row,
)
from .rounding import KEEP_NOTHING, RELATIVE_TIE, TIE_AFTER_MERGING
from .weighting import Gain, measure_gain, sample_tensors

NAME = "read_back"
EMBEDDINGS, HEAD = "token_embd.weight", "output.weight"
FAULTS_SHOWN = 20
# In the derivation of a tensor that an adapter changes.
MERGED = re.compile(r"with (LoRA|DoRA|trained rows)|of the adapter")

# Runs a file, and gives the inputs of the named tensors, or the reason why it cannot.
Observer = Callable[[Output, Collection[str]], Inputs | str]


@dataclass
class _Tally:
    """What is known of one output so far, by tensor name."""

    output: Output
    # Whether it gets the margins for an importance matrix.
    is_weighted: bool
    faults: dict[str, str] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    energies: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    compensated: int = 0
    has_foreign_matrix: bool = False


@dataclass(frozen=True)
class _Copy:
    """A stored tensor that should equal a mapped one. Findings about it go under `label`."""

    tally: _Tally
    mapped: MappedTensor
    tensor: StoredTensor
    label: str
    unrounded: list[int] = field(default_factory=list)
    worst: Counter[int] = field(default_factory=Counter)
    # Faults that stand unless the tensor shows that its errors are compensated.
    suspected_faults: list[str] = field(default_factory=list)

    def add(self, difference: Difference, first: int, last: int) -> None:
        self.tally.errors[self.label] += difference.error
        self.tally.energies[self.label] += difference.energy
        self.unrounded.extend(first + row for row in difference.unrounded)
        self.worst.update({first + row: error for row, error in difference.worst.items()})
        fault = difference.fault
        if fault:
            where = f"rows {first} to {last - 1}" if fault.row is None else f"row {first + fault.row}"
            if fault.certain:
                self.fail(f"{where} {fault.text}")
            else:
                self.suspected_faults.append(f"{where} {fault.text}")

    def fail(self, fault: str) -> None:
        self.tally.faults.setdefault(self.label, fault)

    @property
    def first_suspected_fault(self) -> str:
        if self.suspected_faults:
            return self.suspected_faults[0]
        rows = f"{len(self.unrounded):,} of {self.mapped.rows:,} rows, from row {self.unrounded[0]},"
        return f"{rows} are rounded from other weights"

    def is_excused(self, found: Cancellation | None) -> bool:
        """In a file whose errors cancel on the whole."""
        return found is not None and (errors_cancel([found]) if self.suspected_faults else not found.adds_up)


class _Buffers(threading.local):
    """Each thread's arrays. New ones for every chunk would cost more in page faults than the arithmetic."""

    def __init__(self) -> None:
        self._arrays: dict[str, Floats] = {}

    def get(self, name: str, size: int) -> Floats:
        if name not in self._arrays or self._arrays[name].size < size:
            self._arrays[name] = np.empty(size, np.float32)
        return self._arrays[name]


def compare_tensors(
    model: MappedModel,
    outputs: Sequence[Output],
    observe: Observer,
    *,
    threads: int,
    kernels: Kernels,
    is_ours: bool,
    shard: Path | None = None,
) -> list[Check]:
    """One check for each output. The source is read once for all of them, unless a tensor looks wrong.

    With `shard`, only the tensors in that file have their data compared. A file that `is_ours` comes from
    this very build, so it is known how it was made.
    """
    gain_of = cache(partial(_gain_of_matrix, model, observe))
    tallies = []
    for output in outputs:
        tallies.append(_Tally(output, output.with_imatrix and (is_ours or gain_of(output).is_earned)))
    mapped = {tensor.name: tensor for tensor in model.tensors}
    by_output = [_pair(mapped, tally) for tally in tallies]
    if shard:
        by_output = [[copy for copy in held if copy.tensor.path == shard] for held in by_output]
    copies = defaultdict(list)
    for copy in chain.from_iterable(by_output):
        copies[copy.mapped.name].append(copy)
    compare = partial(_compare, buffers=_Buffers(), compiled=uses_kernels(model, kernels), is_ours=is_ours)
    spans = [(tensor, span) for tensor in model.tensors if copies[tensor.name] for span in tensor.chunks()]
    tasks = (partial(compare, tensor, span, copies[tensor.name]) for tensor, span in spans)
    with step("Reading tensors back", len(spans)) as advance:
        for (tensor, span), found in zip(spans, run_in_order(tasks, threads), strict=True):
            for copy, difference in zip(copies[tensor.name], found, strict=True):
                copy.add(difference, *span)
            advance(1)
        for tally, held in zip(tallies, by_output, strict=True):
            sound = [copy for copy in held if copy.label not in tally.faults]
            _find_misplaced_rows(sound, threads)
            unexplained = [copy for copy in sound if copy.unrounded or copy.suspected_faults]
            _require_compensation(tally, unexplained, observe, threads)
            is_rounded_by_matrix = tally.output.with_imatrix and not tally.compensated and not tally.faults
            if is_rounded_by_matrix and gain_of(tally.output).is_of_another_model:
                # Without training, no columns matter on all texts, so a matrix suits only its own text.
                tally.has_foreign_matrix = not has_random_weights(model)
    return [_verdict(tally) for tally in tallies]


def _gain_of_matrix(model: MappedModel, observe: Observer, output: Output) -> Gain:
    """None is seen in a file that cannot be run."""
    sample = sample_tensors(model, output)
    inputs = observe(output, [mapped.name for mapped, _ in sample]) if sample else ""
    return Gain(0, 0) if isinstance(inputs, str) else measure_gain(sample, inputs)


def _find_misplaced_rows(copies: Sequence[_Copy], threads: int) -> None:
    """For the tensors whose rows the rounding does not vouch for."""

    def find(copy: _Copy) -> tuple[int, int] | None:
        suspects = [row for row, _ in copy.worst.most_common(WORST_ROWS)]
        usual = copy.tally.errors[copy.label] / (copy.tally.energies[copy.label] or 1)
        return misplaced_row(copy.mapped, copy.tensor, suspects, usual)

    doubtful = [copy for copy in copies if copy.unrounded or copy.tensor.info.type in KEEP_NOTHING]
    tasks = [partial(find, copy) for copy in doubtful]
    for copy, found in zip(doubtful, run_in_order(tasks, threads), strict=True):
        if found:
            copy.fail(f"row {found[0]} holds the source's row {found[1]}")


def _require_compensation(tally: _Tally, copies: Sequence[_Copy], observe: Observer, threads: int) -> None:
    if not copies:
        return
    inputs = observe(tally.output, [copy.tensor.info.name for copy in copies])
    if isinstance(inputs, str):
        for copy in copies:
            unknown = f"unless the errors are compensated, which is not known as {inputs}"
            copy.fail(f"{copy.first_suspected_fault}, {unknown}")
        return
    even = at_unit_length(inputs)
    tasks = [partial(measure_cancellation, copy.mapped, copy.tensor, even) for copy in copies]
    measured = list(run_in_order(tasks, threads))
    compensated = errors_cancel(list(filter(None, measured)))
    for copy, found in zip(copies, measured, strict=True):
        # A quantizer may have spent all its freedom on the few tokens with huge activations.
        if compensated and (
            copy.is_excused(found) or copy.is_excused(measure_cancellation(copy.mapped, copy.tensor, inputs))
        ):
            tally.compensated += 1
        else:
            copy.fail(copy.first_suspected_fault)


def _pair(mapped: Mapping[str, MappedTensor], tally: _Tally) -> list[_Copy]:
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
        elif stored[target].info.type not in (mapped[source].exact_type, *TYPICAL_ERROR):
            tally.faults[name] = f"its type is {stored[target].info.type}, which ggufpress cannot judge"
        else:
            label = name if name in stored else f"{name} (missing, so {EMBEDDINGS} stands in)"
            pairs.append(_Copy(tally, mapped[source], stored[target], label))
    return pairs


def _compare(
    tensor: MappedTensor,
    span: tuple[int, int],
    copies: Sequence[_Copy],
    buffers: _Buffers,
    compiled: bool,
    is_ours: bool,
) -> list[Difference]:
    rows = tensor.read(*span)
    may_be_merged_by_peft = not is_ours and MERGED.search(tensor.derivation)
    tie = TIE_AFTER_MERGING if may_be_merged_by_peft else RELATIVE_TIE
    source = SourceRows(ggml.widen(rows, buffers.get("mapped", rows.size)), compiled=compiled, tie=tie)

    def difference(tensor_type: str, with_imatrix: bool, data: bytes) -> Difference:
        values = ggml.dequantize(tensor_type, np.frombuffer(data, np.uint8), buffers.get("stored", rows.size))
        if may_be_merged_by_peft and tensor_type in UNQUANTIZED:
            return source.compare("BF16", values.copy(), with_imatrix)
        if tensor_type == "F32" or (tensor.read_packed and tensor_type == tensor.fixed_type):
            return source.compare_exactly(values)
        return source.compare(tensor_type, values, with_imatrix)

    # Mixes share many tensors, and equal bytes need judging once.
    held = [(copy.tensor.info.type, copy.tally.is_weighted, copy.tensor.read(*span)) for copy in copies]
    found: list[Difference] = []
    for index, entry in enumerate(held):
        first = held.index(entry)
        found.append(found[first] if first < index else difference(*entry))
    return found


def _verdict(tally: _Tally) -> Check:
    output = tally.output
    count = len(tally.output.tensors)
    if tally.faults:
        (name, fault), *others = tally.faults.items()
        also = f" Also wrong: {some_names([name for name, _ in others])}." if others else ""
        return Check(
            name=NAME,
            status="failed",
            summary=f"{output.quant} does not hold the mapped weights. {name}: {fault}.{also}",
            files=output.names,
            figures={
                "tensors": count,
                "wrong_tensors": len(tally.faults),
                "faults": dict(list(tally.faults.items())[:FAULTS_SHOWN]),
            },
            effect="weights",
        )
    if tally.has_foreign_matrix:
        summary = (
            f"{output.quant} was rounded with an importance matrix, and it does not suit this model: "
            "on real inputs, it gains next to nothing over plain rounding."
        )
        return Check(name=NAME, status="failed", summary=summary, files=output.names, effect="weights")
    errors = {
        name: math.sqrt(tally.errors[name] / energy) if 0 < energy < math.inf else 0.0
        for name, energy in tally.energies.items()
    }
    return passed_check(output, errors, tally.compensated)


def passed_check(output: Output, errors: Mapping[str, float], compensated: int = 0) -> Check:
    """`errors` has the relative errors of tensors, by their names."""
    count = len(output.tensors)
    worst = max(errors, key=errors.__getitem__, default="")
    summary = f"All {count:,} tensors of {output.quant} hold the weights that ggufpress maps from the source."
    if compensated:
        summary += f" In {compensated:,} of them the rounding errors are compensated."
    return Check(
        name=NAME,
        status="passed",
        summary=summary,
        files=output.names,
        figures={
            "tensors": count,
            "largest_relative_error": round(errors.get(worst, 0), 6),
            "in_tensor": worst,
        },
    )

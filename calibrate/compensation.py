"""Rounding a model's tensors while it reads the calibration text.

The text goes through the model a weight at a time. At each weight, the moments of its inputs are summed, the
weight is rounded to every type that is wanted, and the moments are dropped. So one pass serves a whole
ladder, and memory holds the statistics of one matrix, however many layers and experts there are. Each
finished tensor is a file, which a killed run finds again.

The rounding `best` takes a pass for each quant. A twin of the text runs through the weights that are rounded
already, and each weight is aimed at the float model's results, so that it makes up for the errors before it.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from ..convert.quantize.coverage import EXEMPT_TENSORS, is_usable
from ..convert.quantize.encode import checked_rows, require_finite
from ..convert.quantize.pool import run_in_order
from ..convert.quantize.rounding import RoundedRows, Rounder, most_uncancelled
from ..convert.quantize.sampled import SampledKernels
from ..convert.quantize.write import Kernels, choose_quantizer
from ..core import events
from ..core.child import Child
from ..core.digests import digest_of
from ..core.files import writing
from ..formats.header import TensorInfo
from ..formats.imatrix import Activations, ImportanceMatrix
from ..formats.mapped import MappedModel, MappedTensor
from ..formats.moments import Moments
from ..measure.scratch_model import calibration_quant, calibration_size
from ..runtime import ggml, moments
from ..runtime.ggml import Floats
from ..runtime.importance import Ids
from .importance import CalibrationInputs, loaded_model, require_finite_inputs

# Of a longer text, the moments are summed over chunks that are spread evenly through it.
MOST_TOKENS, MOST_CHUNKS = 65536, 256
FEWEST_CHUNKS = 2
LARGEST_UNQUANTIZED = 64 << 20
EMBEDDINGS = "token_embd.weight"
# One task rounds so many of the ranges of rows in which a tensor is read.
SPANS_AT_ONCE = 2

# By a tensor's name and then by type, the file that gets its blocks.
Paths = Mapping[str, Mapping[str, Path]]


@dataclass(frozen=True)
class Compensation:
    """The rounded tensors wait in `folder`, which belongs to this model and text alone."""

    inputs: CalibrationInputs
    folder: Path
    kernels: Kernels
    memory: int

    def round_with_matrix(self, infos: Collection[TensorInfo]) -> ImportanceMatrix | None:
        """The same pass gives the importance matrix, unless the text is too long to be in it whole."""
        return self._run(_paths(self.folder, infos), twins=False)

    def round(self, infos: Collection[TensorInfo]) -> dict[TensorInfo, Path]:
        """Each tensor by itself, so that all quants can share it. Those that never run are left out."""
        return self._rounded(self.folder, infos, twins=False)

    def round_best(self, infos: Collection[TensorInfo]) -> dict[TensorInfo, Path]:
        """The tensors of one quant, where each depends on all before it."""
        mix = digest_of(sorted((info.name, info.type) for info in infos))
        return self._rounded(self.folder / mix[:16], infos, twins=True)

    def _rounded(self, folder: Path, infos: Collection[TensorInfo], twins: bool) -> dict[TensorInfo, Path]:
        paths = _paths(folder, infos)
        files = {info: paths[info.name][info.type] for info in infos}
        if not all(path.exists() for path in files.values()):
            folder.mkdir(parents=True, exist_ok=True)
            self._run(paths, twins)
        return {info: path for info, path in files.items() if path.exists()}

    def _run(self, paths: Paths, twins: bool) -> ImportanceMatrix | None:
        inputs = self.inputs
        tensors = {tensor.name: tensor for tensor in inputs.model.tensors}
        # Stopping at a weight changes the last bits of its result, which must not depend on what is wanted.
        watched = set() if twins else tensors.keys() - EXEMPT_TENSORS
        quantizer = choose_quantizer(inputs.model, self.kernels, SampledKernels())
        uncancelled = most_uncancelled(inputs.model)
        make_rounder = partial(
            Rounder, quantizer=quantizer, most_uncancelled=uncancelled, threads=inputs.threads
        )
        entries: dict[str, Activations] = {}
        weights_by_rounding: Counter[bool] = Counter()
        with loaded_model(inputs, _running_quant(inputs.model, twins), may_use_gpu=False) as (
            child,
            all_chunks,
        ):
            chunks = self._chunks_that_fit(all_chunks, twins)
            stops = child.call(moments.start, chunks.tolist(), {*watched, *paths}, inputs.threads, twins)
            with events.step("Calibrating and rounding", len(stops)) as advance:
                for stop in stops:
                    seen = entries[stop.name] = child.call(moments.advance)
                    require_finite_inputs(inputs, {stop.name: seen})
                    missing = _missing([tensors[name] for name in stop.siblings], paths)
                    if missing:
                        tasks = _tasks(child, missing, seen, make_rounder)
                        weights_by_rounding += _write(missing, run_in_order(tasks, inputs.threads))
                    if twins and stop != stops[-1]:
                        [(tensor_type, path)] = paths[stop.name].items()
                        child.call(moments.multiply_twins, path, tensor_type)
                    advance(1)
        if weights_by_rounding[False]:
            share = weights_by_rounding[False] / weights_by_rounding.total()
            events.note(
                f"{share:.1%} of the weights keep ggml's rounding: ours did not win on held-out text."
            )
        if len(chunks) < len(all_chunks):
            return None
        entries = {name: entry for name, entry in entries.items() if name in watched}
        return ImportanceMatrix(entries, inputs.dataset, *chunks.shape)

    def _chunks_that_fit(self, chunks: Ids, twins: bool) -> Ids:
        size = chunks.shape[1]
        most_tokens = max(MOST_TOKENS, self.inputs.table.sampled_tokens or 0)
        count = min(len(chunks), max(FEWEST_CHUNKS, min(MOST_CHUNKS, most_tokens // size)))
        fitting = max(FEWEST_CHUNKS, self.memory // (size * token_memory(self.inputs.model, twins)))
        if fitting < count:
            events.warn(
                f"The memory allowed holds {fitting * size:,} of the {count * size:,} tokens to round with. "
                "More memory would give a little less error."
            )
            count = fitting
        spread: Ids = chunks.take(np.arange(count) * len(chunks) // count, axis=0)
        return spread


def _running_quant(model: MappedModel, twins: bool) -> str:
    """Statistics hardly change in 8 bits, which halve the disk. Twins aim at exact results."""
    if twins or calibration_size(model) <= LARGEST_UNQUANTIZED:
        return calibration_quant(model)
    return "Q8_0"


def token_memory(model: MappedModel, twins: bool) -> int:
    """About how many bytes each token of the text takes while it waits in a layer."""
    widest = model.setting("embedding_length")
    for tensor in model.tensors:
        if "blk." in tensor.name and len(tensor.shape) > 1:
            copies = model.setting("expert_used_count", 1) if "_exps" in tensor.name else 1
            widest = max(widest, tensor.shape[-2] * copies)
    one_run = 4 * (3 * widest + 10 * model.setting("embedding_length"))
    # The inputs are held once more at unit length, and so is a twin's difference from the float ones.
    return int(2 * one_run + 12 * widest if twins else one_run + 4 * widest)


def _paths(folder: Path, infos: Collection[TensorInfo]) -> Paths:
    paths: dict[str, dict[str, Path]] = defaultdict(dict)
    for info in infos:
        paths[info.name][info.type] = folder / f"{info.name}.{info.type}"
    return dict(paths)


@dataclass(frozen=True)
class _Wanted:
    tensor: MappedTensor
    type: str
    path: Path


def _missing(tensors: Sequence[MappedTensor], paths: Paths) -> list[_Wanted]:
    missing = []
    for tensor in tensors:
        for tensor_type, path in paths.get(tensor.name, {}).items():
            if not path.exists():
                missing.append(_Wanted(tensor, tensor_type, path))
    return missing


def _tasks(
    child: Child, missing: Sequence[_Wanted], seen: Activations, make_rounder: Callable[[Moments], Rounder]
) -> Iterator[Callable[[], tuple[_Wanted, RoundedRows]]]:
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
    rounder: Rounder, wanted: _Wanted, spans: Sequence[tuple[int, int]], importance: Floats | None
) -> tuple[_Wanted, RoundedRows]:
    tensor = wanted.tensor
    rows = np.concatenate([ggml.widen(checked_rows(tensor, span, [wanted.type])) for span in spans])
    rounded = rounder.round(wanted.type, rows, spans[0][0] % tensor.rows_per_matrix, importance)
    require_finite(tensor, wanted.type, rounded.data)
    return wanted, rounded


def _write(missing: Sequence[_Wanted], results: Iterator[tuple[_Wanted, RoundedRows]]) -> Counter[bool]:
    """Each file gets its name once it is whole. Returns the weights, by whether they are compensated."""
    partial_paths = {wanted.path: wanted.path.with_name(f"{wanted.path.name}.partial") for wanted in missing}
    for path in partial_paths.values():
        path.unlink(missing_ok=True)
    weights: Counter[bool] = Counter()
    for wanted, rounded in results:
        path = partial_paths[wanted.path]
        with writing(path), path.open("ab") as file:
            file.write(rounded.data.data)
        weights[rounded.is_compensated] += rounded.weights
    for final, path in partial_paths.items():
        path.replace(final)
    return weights

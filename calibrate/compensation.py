"""Rounding a model's tensors while it reads the calibration text.

The text goes through the model a weight at a time. At each weight, the moments of its inputs are summed, the
weight is rounded to every type that is wanted, and the moments are dropped. So one pass serves a whole
ladder, and memory holds the statistics of one matrix, however many layers and experts there are. Each
finished tensor is a file, which a killed run finds again.

The rounding `best` takes a pass for each quant. A twin of the text runs through the weights that are rounded
already, and each weight is aimed at the float model's results, so that it makes up for the errors before it.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np

from ..convert.quantize.coverage import EXEMPT_TENSORS
from ..convert.quantize.pool import run_in_order
from ..convert.quantize.rounding import Rounder, most_uncancelled
from ..convert.quantize.sampled import SampledKernels
from ..convert.quantize.write import Kernels, choose_quantizer
from ..core import events
from ..core.child import Child
from ..core.digests import digest_of
from ..formats.header import TensorInfo
from ..formats.imatrix import Activations, ImportanceMatrix
from ..formats.mapped import MappedModel
from ..formats.quants import UNQUANTIZED
from ..measure.scratch_model import calibration_quant, calibration_size
from ..runtime import ggml, gpu, moments
from ..runtime.importance import Ids
from ..runtime.moments import Twins
from ..runtime.survey import Stop
from .importance import CalibrationInputs, loaded_model, require_finite_inputs
from .rounded_files import EMBEDDINGS, Paths, Task, missing_files, rounding_tasks, write_rounded

# Of a longer text, the moments are summed over chunks that are spread evenly through it.
MOST_TOKENS, MOST_CHUNKS = 65536, 256
FEWEST_CHUNKS = 2
LARGEST_UNQUANTIZED = 64 << 20


@dataclass(frozen=True)
class Compensation:
    """The rounded tensors wait in `folder`, which belongs to this model and text alone."""

    inputs: CalibrationInputs
    folder: Path
    kernels: Kernels
    memory: int

    def round_with_matrix(self, infos: Collection[TensorInfo]) -> ImportanceMatrix | None:
        """The same pass gives the importance matrix, unless the text is too long to be in it whole."""
        return self._run(_paths(self.folder, infos), twins=None)

    def round(self, infos: Collection[TensorInfo]) -> dict[TensorInfo, Path]:
        """Each tensor by itself, so that all quants can share it. Those that never run are left out."""
        return self._rounded(self.folder, infos, twins=None)

    def round_best(
        self, infos: Collection[TensorInfo], embeddings_type: str | None = None
    ) -> dict[TensorInfo, Path]:
        """The tensors of one quant, where each depends on all before it, and on the quant's embeddings."""
        is_known = _ggml_rounds_embeddings(self.inputs.model, embeddings_type)
        twins = Twins(embeddings_type if is_known else None)
        mix = digest_of(sorted((info.name, info.type) for info in infos), twins.embeddings_type)
        return self._rounded(self.folder / mix[:16], infos, twins)

    def _rounded(
        self, folder: Path, infos: Collection[TensorInfo], twins: Twins | None
    ) -> dict[TensorInfo, Path]:
        paths = _paths(folder, infos)
        files = {info: paths[info.name][info.type] for info in infos}
        if not all(path.exists() for path in files.values()):
            folder.mkdir(parents=True, exist_ok=True)
            self._run(paths, twins)
        return {info: path for info, path in files.items() if path.exists()}

    def _run(self, paths: Paths, twins: Twins | None) -> ImportanceMatrix | None:
        inputs, is_best = self.inputs, twins is not None
        tensors = {tensor.name: tensor for tensor in inputs.model.tensors}
        # Stopping at a weight changes the last bits of its result, which must not depend on what is wanted.
        watched = set() if is_best else tensors.keys() - EXEMPT_TENSORS
        quantizer = choose_quantizer(inputs.model, self.kernels, SampledKernels())
        uncancelled = most_uncancelled(inputs.model)
        make_rounder = partial(
            Rounder,
            quantizer=quantizer,
            most_uncancelled=uncancelled,
            threads=inputs.threads,
            thorough=is_best,
        )
        entries: dict[str, Activations] = {}
        begun: set[str] = set()

        def tasks_at(stop: Stop) -> Iterator[Task]:
            seen = entries[stop.name] = child.call(moments.advance)
            require_finite_inputs(inputs, {stop.name: seen})
            missing = missing_files([tensors[name] for name in stop.siblings if name not in begun], paths)
            begun.update(stop.siblings)
            if missing:
                yield from rounding_tasks(child, missing, seen, make_rounder)
            advance(1)

        weights_by_rounding: Counter[bool] = Counter()
        running_quant = _running_quant(inputs.model, is_best)
        with loaded_model(inputs, running_quant, gpu="products") as (child, all_chunks):
            chunks = self._chunks_that_fit(all_chunks, is_best)
            if not paths and len(chunks) < len(all_chunks):
                return None
            stops = child.call(moments.start, chunks.tolist(), {*watched, *paths}, inputs.threads, twins)
            _use_any_gpu(child)
            title = "Calibrating and rounding" if paths else "Computing the importance matrix"
            with events.step(title, len(stops)) as advance:
                if is_best:
                    for stop in stops:
                        weights_by_rounding += write_rounded(run_in_order(tasks_at(stop), inputs.threads))
                        if stop != stops[-1]:
                            [(tensor_type, path)] = paths[stop.name].items()
                            child.call(moments.multiply_twins, path, tensor_type)
                else:  # The text goes on to the next weight while the last rows of this one are rounded.
                    tasks = chain.from_iterable(map(tasks_at, stops))
                    weights_by_rounding = write_rounded(run_in_order(tasks, inputs.threads))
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


def _ggml_rounds_embeddings(model: MappedModel, tensor_type: str | None) -> bool:
    """Those that are the head too are compensated, and so are known only after the pass."""
    if not tensor_type or tensor_type in UNQUANTIZED or model.head == EMBEDDINGS:
        return False
    [embeddings] = (tensor for tensor in model.tensors if tensor.name == EMBEDDINGS)
    is_copied = tensor_type in (embeddings.grid_type, embeddings.fixed_type)
    return not is_copied and not ggml.aborts_without_importance(tensor_type)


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


def _use_any_gpu(child: Child) -> None:
    found = child.call(gpu.emptiest_gpu)
    if not found:
        return
    if child.call(moments.use_gpu, found.name):
        events.note(f"Calibrating on {found.description}.")
    else:
        events.note(
            f"Calibrating on the CPU, since {found.description} has no room for this model's matrices."
        )


def _paths(folder: Path, infos: Collection[TensorInfo]) -> Paths:
    paths: dict[str, dict[str, Path]] = defaultdict(dict)
    for info in infos:
        paths[info.name][info.type] = folder / f"{info.name}.{info.type}"
    return dict(paths)

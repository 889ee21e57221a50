"""Computing an importance matrix: the unquantized model reads a calibration text in libllama."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..convert.quantize.coverage import EXEMPT_TENSORS, some_names
from ..core.child import Child
from ..core.errors import SourceError, UsageError
from ..core.events import step, warn
from ..core.files import scratch_folder
from ..formats.header import Header, Metadata
from ..formats.imatrix import Activations, ImportanceMatrix
from ..formats.mapped import MappedModel
from ..measure.scratch_model import calibration_quant, write_scratch_model
from ..recipes.quant_tables import ImatrixTable
from ..runtime import importance
from ..runtime.library import GpuUse, runtime_child

FEWEST_TOKENS = 32


@dataclass(frozen=True)
class CalibrationInputs:
    """A model and its text. Running them needs room in `scratch` for the unquantized model."""

    model: MappedModel
    vocab: Metadata
    text: str
    table: ImatrixTable
    scratch: Path
    threads: int

    @property
    def dataset(self) -> str:
        return self.table.calibration.name if self.table.calibration else "sampled"


def compute_imatrix(inputs: CalibrationInputs) -> ImportanceMatrix:
    """As llama-imatrix with `--parse-special`, a chunk at a time."""
    names = [tensor.name for tensor in inputs.model.tensors if tensor.name not in EXEMPT_TENSORS]
    with loaded_model(inputs, calibration_quant(inputs.model), gpu="layers") as (child, chunks):
        child.call(importance.watch, names, chunks.shape[1], inputs.threads)
        with step("Computing the importance matrix", len(chunks)) as advance:
            for ids in chunks:
                child.call(importance.observe, ids.tolist())
                advance(1)
        entries = child.call(importance.collected)
    require_finite_inputs(inputs, entries)
    return ImportanceMatrix(entries, inputs.dataset, *chunks.shape)


@contextmanager
def loaded_model(
    inputs: CalibrationInputs, quant: str, *, gpu: GpuUse
) -> Iterator[tuple[Child, importance.Ids]]:
    """A child that holds the model in this quant, and the text's ids with a row for each chunk."""
    model, table = inputs.model, inputs.table
    context = Header(model.metadata).get(f"{model.architecture}.context_length", table.chunk_tokens)
    size = min(table.chunk_tokens, context)
    if not inputs.text.strip():
        raise _too_short(inputs.dataset, 0)
    with scratch_folder(inputs.scratch) as folder, runtime_child(gpu=gpu) as child:
        path = folder / "calibrated.gguf"
        write_scratch_model(model, inputs.vocab, quant, path, inputs.threads)
        child.call(importance.load, path)
        ids = child.call(importance.tokenize, inputs.text)
        if len(ids) < min(size, FEWEST_TOKENS):
            raise _too_short(inputs.dataset, len(ids))
        if len(ids) < size:
            warn(f"{inputs.dataset} has only {len(ids)} tokens. A matrix is better from some thousands.")
            size = len(ids)
        whole_chunks = ids[: len(ids) // size * size].reshape(-1, size)
        yield child, whole_chunks[: table.chunks]


def require_finite_inputs(inputs: CalibrationInputs, entries: Mapping[str, Activations]) -> None:
    broken = [name for name, entry in entries.items() if not np.isfinite(entry.sums).all()]
    if broken:
        raise SourceError(
            f"On {inputs.dataset}, the model's activations are not finite at {some_names(broken)}.",
            "Build Q8_0 alone, and the gate will show whether the model runs at all.",
        )


def _too_short(dataset: str, tokens: int) -> UsageError:
    return UsageError(
        f"The calibration text {dataset} has {tokens} tokens, and at least {FEWEST_TOKENS} are needed.",
        "Give some pages of the kind of text that the model will see.",
    )

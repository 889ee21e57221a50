"""Computing an importance matrix: the unquantized model reads a calibration text in libllama."""

from pathlib import Path

import numpy as np

from ..convert.quantize.coverage import EXEMPT_TENSORS, some_names
from ..core.errors import SourceError, UsageError
from ..core.events import step, warn
from ..core.files import scratch_folder
from ..formats.header import Header, Metadata
from ..formats.imatrix import ImportanceMatrix
from ..formats.mapped import MappedModel
from ..formats.moments import Moments
from ..measure.scratch_model import stored_quant, write_scratch_model
from ..recipes.quant_tables import ImatrixTable
from ..runtime import importance
from ..runtime.library import runtime_child

FEWEST_TOKENS = 32


def compute_imatrix(
    model: MappedModel,
    vocab: Metadata,
    text: str,
    table: ImatrixTable,
    *,
    scratch: Path,
    threads: int,
    moments: Moments | None = None,
) -> ImportanceMatrix:
    """As llama-imatrix with `--parse-special`. It needs room in `scratch` for the unquantized model.

    The same pass fills `moments`.
    """
    dataset = table.calibration.name if table.calibration else "sampled"
    context = Header(model.metadata).get(f"{model.architecture}.context_length", table.chunk_tokens)
    size = min(table.chunk_tokens, context)
    names = [tensor.name for tensor in model.tensors if tensor.name not in EXEMPT_TENSORS]
    if moments and model.head:
        names.append(model.head)
    if not text.strip():
        raise _too_short(dataset, 0)
    with scratch_folder(scratch) as folder, runtime_child(may_use_gpu=True) as child:
        path = folder / "unquantized.gguf"
        write_scratch_model(model, vocab, stored_quant(model), path, threads)
        ids = child.call(importance.start, path, names, text, size, threads, moments)
        if len(ids) < min(size, FEWEST_TOKENS):
            raise _too_short(dataset, len(ids))
        if len(ids) < size:
            warn(f"{dataset} has only {len(ids)} tokens. A matrix is better from some thousands.")
            size = len(ids)
        starts = range(0, len(ids) - size + 1, size)[: table.chunks]
        with step("Computing the importance matrix", len(starts)) as advance:
            for start in starts:
                child.call(importance.observe, ids[start : start + size])
                advance(1)
        entries = child.call(importance.collected)
    broken = [name for name, entry in entries.items() if not np.isfinite(entry.sums).all()]
    if broken:
        raise SourceError(
            f"On {dataset}, the model's activations are not finite at {some_names(broken)}.",
            "Build once without --calibration, and the gate will show whether the model runs at all.",
        )
    entries = {name: entry for name, entry in entries.items() if name not in EXEMPT_TENSORS}
    return ImportanceMatrix(entries, dataset, len(starts), size)


def _too_short(dataset: str, tokens: int) -> UsageError:
    return UsageError(
        f"The calibration text {dataset} has {tokens} tokens, and at least {FEWEST_TOKENS} are needed.",
        "Give some pages of the kind of text that the model will see.",
    )

"""A file of a family that ggufpress cannot map, run against transformers as it is.

Its bound comes from the source: transformers also runs with as much noise as the file's types add.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ...convert.checkpoint.containers import read_stored
from ...convert.checkpoint.pooling import read_pooling
from ...convert.checkpoint.select import weight_files
from ...core.child import ChildFailed
from ...core.documents import read_json
from ...core.errors import SourceError
from ...core.source import SourceFiles
from ...formats.mapped import ModelKind
from ...formats.output import Output
from ...runtime.model import open_model
from ..quants.bounds import TYPICAL_ERROR
from .comparison import prose_perplexity
from .distance import Answer, Distance, measure, runtime_answer
from .inputs import Input, without_token_types
from .plan import BASE_MEMORY, F32_BYTES
from .reference import Variation, load_answers, read_checkpoint, reference_child, save_answers

# Real rounding is not quite noise, and one draw of noise is not its mean.
NOISE_MARGIN = 5


@dataclass(frozen=True)
class FileComparison:
    """`noise` is how far the source moves under rounding like the file's; None for a file in F32."""

    found: Distance
    noise: Distance | None
    perplexity: float | None

    @property
    def close(self) -> bool:
        return self.found.close or bool(self.noise and self.found.error < NOISE_MARGIN * self.noise.error)


def source_kind(files: SourceFiles) -> ModelKind:
    config = read_json(files, "config.json")
    class_name = str((config.get("architectures") or [""])[0])
    if class_name.endswith("ForSequenceClassification"):
        return "reranker"
    if read_pooling(files) or not re.search("CausalLM|Generation|LMHead", class_name):
        return "embedding"
    return "seq2seq" if config.get("is_encoder_decoder") else "causal"


def memory_needed(files: SourceFiles) -> int:
    """transformers reads 16-bit weights beside the F32 ones."""
    weights = sum(math.prod(tensor.shape) for tensor in read_stored(files, weight_files(files)))
    return BASE_MEMORY + F32_BYTES * weights * 3 // 2


def compare_file(
    output: Output, files: SourceFiles, inputs: Sequence[Input], scratch: Path, threads: int
) -> FileComparison:
    kind = source_kind(files)
    pooling = read_pooling(files) or "mean"
    inputs = without_token_types(inputs)
    source = read_checkpoint(kind, files, weight_files(files))
    error = _rounding_error(output)
    answers: dict[float, list[Answer]] = {}
    with reference_child() as child:
        for rounding_error in {0.0, error}:
            folder = scratch / f"answers-{len(answers)}"
            variation = Variation(rounding_error=rounding_error)
            try:
                child.call(save_answers, source, variation, inputs, folder, threads)
            except ChildFailed as failure:
                raise SourceError(failure.cause) from None
            answers[rounding_error] = load_answers(folder, len(inputs), pooling)
    context = max(len(each.ids) for each in inputs)
    with open_model(
        output.paths, threads=threads, exact=True, context=context, ranks=kind == "reranker"
    ) as file:
        [found] = measure(kind, inputs, (runtime_answer(kind, file, each) for each in inputs), [answers[0]])
    noise = measure(kind, inputs, answers[error], [answers[0]])[0] if error else None
    return FileComparison(found, noise, prose_perplexity(kind, inputs[0], answers[0][0]))


def _rounding_error(output: Output) -> float:
    """The mean over the file's matrices of what their types lose."""
    errors = [TYPICAL_ERROR.get(t.info.type, 0) for t in output.tensors.values() if len(t.info.shape) > 1]
    return sum(errors) / max(1, len(errors))

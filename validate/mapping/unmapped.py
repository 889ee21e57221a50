"""A file of a family that ggufpress cannot map, run against transformers as it is.

Its bound comes from the source: transformers also runs with as much noise as the file's types add.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ...convert.checkpoint.pooling import read_pooling
from ...core.child import ChildFailed
from ...core.documents import read_json
from ...core.errors import SourceError
from ...core.source import SourceFiles
from ...formats.mapped import ModelKind
from ...formats.output import Output
from ...formats.proof import Answer, Input
from ...reference.answers import Variation, load_answers, save_answers
from ...reference.checkpoint import read_checkpoint, reference_child
from ...runtime.exact import ExactRun
from ..quants.bounds import TYPICAL_ERROR
from .comparison import prose_perplexity, runtime_answers
from .distance import Distance, measure
from .inputs import without_token_types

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


def compare_file(
    output: Output, files: SourceFiles, inputs: Sequence[Input], scratch: Path, threads: int
) -> FileComparison:
    kind = source_kind(files)
    inputs = without_token_types(inputs)
    source = read_checkpoint(kind, files)
    error = _rounding_error(output)
    answers: dict[float, list[Answer]] = {}
    with reference_child(files) as child:
        for rounding_error in {0.0, error}:
            folder = scratch / f"answers-{len(answers)}"
            variation = Variation(rounding_error=rounding_error)
            try:
                child.call(save_answers, source, variation, inputs, folder, threads)
            except ChildFailed as failure:
                raise SourceError(failure.cause) from None
            answers[rounding_error] = load_answers(source, folder, len(inputs))
    of_file, _ = runtime_answers(ExactRun(output.paths, kind, threads), inputs, scratch / "file")
    found = measure(kind, inputs, of_file, answers[0])
    noise = measure(kind, inputs, answers[error], answers[0]) if error else None
    return FileComparison(found, noise, prose_perplexity(kind, inputs[0], answers[0][0]))


def _rounding_error(output: Output) -> float:
    """The mean over the file's matrices of what their types lose."""
    errors = [TYPICAL_ERROR.get(t.info.type, 0) for t in output.tensors.values() if len(t.info.shape) > 1]
    return sum(errors) / max(1, len(errors))

"""The answers that quants are compared with: the unquantized model's, or Q8_0's if that is all that fits."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...convert.quantize.scratch import estimated_size, stored_quant, write_scratch_model
from ...core.child import ChildFailed
from ...core.documents import read_user_text
from ...core.events import step
from ...formats.header import Header
from ...formats.mapped import MappedModel, predicts_tokens
from ...formats.output import Output
from ...formats.vocab import vocabulary_keys
from ...recipes.quant_tables import QUALITY_TOKENS, QualityTable
from ...runtime.ggml import Floats
from ...runtime.model import BATCH
from ..subject import Subject
from .evaluation import BadResults, Evaluation, builtin_prose, make_evaluation

# A model is trained if its perplexity on ordinary prose is under this share of its vocabulary's size.
TRAINED_PERPLEXITY = 0.01
# A batch of logits exists in libllama, in the pipe, here, and once more as the baseline's.
LOGIT_COPIES = 4


@dataclass(frozen=True)
class Baseline:
    """`source` is the output that gave the answers, if one did. They wait in `batches`, on disk."""

    quant: str
    source: Output | None
    evaluation: Evaluation
    batches: tuple[Path, ...]
    perplexity: float | None
    trained: bool | None

    def answers(self) -> Iterator[Floats]:
        return map(np.load, self.batches)


def fits(model: MappedModel | None, size: int, memory: int) -> bool:
    """Whether a file of this size runs within the cap."""
    return size + LOGIT_COPIES * _logit_bytes(model, BATCH) <= memory


def scratch_bytes(
    model: MappedModel, quants: Sequence[str], memory: int, quality: QualityTable | None = None
) -> int:
    """The most disk that the checks of these quants use. No weight is read, so the source may be F32."""
    quant = _first_fitting(model, ("F32", "BF16", "Q8_0"), memory)
    if quant is None:
        return 0
    answers = _logit_bytes(model, (quality or QualityTable()).tokens)
    return answers + (0 if quant in quants else estimated_size(model, quant))


def find_baseline(
    subject: Subject, model: MappedModel, sound: Sequence[Output], folder: Path
) -> Baseline | str:
    """The baseline, or the reason why there is none. A `sound` output of its type saves a scratch file."""
    table, threads, memory = subject.recipe.quality, subject.threads, subject.memory
    text = read_user_text(table.text) if table.text else builtin_prose()
    evaluation = make_evaluation(model.kind, Header(model.metadata), text, subject.encode, table.tokens)
    # Whatever text the recipe names, ordinary prose tells whether the model is trained.
    prose = make_evaluation(
        model.kind, Header(model.metadata), builtin_prose(), subject.encode, QUALITY_TOKENS
    )
    if not (quant := _first_fitting(model, (stored_quant(model), "BF16", "Q8_0"), memory)):
        return f"No baseline fits in the {memory / 2**20:,.0f} MiB of memory allowed, not even Q8_0."
    source = next((output for name in (quant, "F32") for output in sound if output.quant == name), None)
    paths = source.paths if source else (folder / "baseline.gguf",)
    try:
        if source is None:
            write_scratch_model(model, vocabulary_keys(subject.metadata), quant, paths[0], threads)
        with step(f"Running the {quant} baseline"):
            batches = _keep(evaluation.answers(paths, threads), folder)
            answers = map(np.load, batches) if prose == evaluation else prose.answers(paths, threads)
            perplexity = prose.perplexity(answers) if prose.predicts_tokens else None
    except (ChildFailed, BadResults) as error:
        return f"The {quant} baseline does not run: {error.cause}"
    trained = None if perplexity is None else perplexity < TRAINED_PERPLEXITY * model.embedding_rows
    return Baseline(source.quant if source else quant, source, evaluation, batches, perplexity, trained)


def _keep(answers: Iterator[Floats], folder: Path) -> tuple[Path, ...]:
    paths = []
    for index, rows in enumerate(answers):
        paths.append(folder / f"answers-{index}.npy")
        np.save(paths[-1], rows)
    return tuple(paths)


def _first_fitting(model: MappedModel, quants: Sequence[str], memory: int) -> str | None:
    return next((quant for quant in quants if fits(model, estimated_size(model, quant), memory)), None)


def _logit_bytes(model: MappedModel | None, rows: int) -> int:
    return 4 * rows * model.embedding_rows if model and predicts_tokens(model.kind) else 0

"""The answers that quants are compared with: the unquantized model's, or Q8_0's if that is all that fits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...core.child import ChildFailed
from ...core.errors import SourceError
from ...core.events import step, warn
from ...core.files import scratch_folder
from ...formats.header import Header, Metadata
from ...formats.imatrix import Activations
from ...formats.mapped import MappedModel, predicts_tokens
from ...formats.output import Output
from ...formats.vocab import vocabulary_keys
from ...measure.evaluation import OWN_TEXT, PROSE, WINDOWS, BadResults, builtin_texts, make_evaluation
from ...measure.figures import KeptAnswers, compare_answers, keep_answers
from ...measure.metrics import predicts_prose
from ...measure.scratch_model import estimated_size, stored_quant, write_scratch_model
from ...measure.texts import builtin_prose
from ...runtime.model import BATCH
from ...text.rows.texts import user_text
from ...text.samples import natural_texts
from ..subject import Resources, Source
from .right_quant import own_importance
from .untrained import before_training

# A batch of logits exists in libllama, in the pipe, here, and once more as the baseline's.
LOGIT_COPIES = 4
# Enough to tell a trained model from a random one.
PROSE_TOKENS = 64
IMPORTANCE_TOKENS, CHARACTERS_OF_EACH_TEXT = 512, 200


@dataclass(frozen=True)
class Baseline:
    """`output` is the one that gave the answers, if one did. An encoder has no `predicts_prose`."""

    quant: str
    output: Output | None
    answers: KeptAnswers
    predicts_prose: bool | None
    # For the right quants that take a matrix.
    importance: Mapping[str, Activations]
    # How far a fine-tune's base lies from it, on the same inputs.
    fine_tune_kl: float | None = None


def memory_to_run(model: MappedModel | None, size: int) -> int:
    """For a file of this size."""
    return size + LOGIT_COPIES * _logit_bytes(model, BATCH)


def fits(model: MappedModel | None, size: int, memory: int) -> bool:
    return memory_to_run(model, size) <= memory


def memory_for_baseline(model: MappedModel) -> int:
    return memory_to_run(model, estimated_size(model, "Q8_0"))


def scratch_bytes(model: MappedModel, sizes: Mapping[str, int], memory: int, tokens: int) -> int:
    """The most disk that the checks of quants of these sizes use. The source may be F32, for all it knows."""
    quant = _first_fitting(model, ("F32", "BF16", "Q8_0"), memory)
    if quant is None:
        return 0
    answers = _logit_bytes(model, tokens + WINDOWS[model.kind]) // 2
    right_quants = [size for name, size in sizes.items() if name != quant and fits(model, size, memory)]
    return answers + max([0 if quant in sizes else estimated_size(model, quant), *right_quants])


def find_baseline(
    source: Source,
    metadata: Metadata,
    resources: Resources,
    model: MappedModel,
    sound: Sequence[Output],
    folder: Path,
    *,
    with_importance: bool,
) -> Baseline | str:
    """The baseline, or the reason why there is none. A `sound` output of its type saves a scratch file."""
    table, threads, memory = source.recipe.quality, resources.threads, resources.memory
    if table.text:
        texts = {OWN_TEXT: user_text(table.text, source.tokenizer, resources.quality_tokens)}
    else:
        texts = builtin_texts(model.kind, source.tokenizer)
    evaluation = make_evaluation(
        model.kind, Header(model.metadata), texts, source.encode, resources.quality_tokens
    )
    quant = _first_fitting(model, (stored_quant(model), "BF16", "Q8_0"), memory)
    if not quant:
        return f"No baseline fits in the {memory / 2**20:,.0f} MiB of memory allowed, not even Q8_0."
    built = _output_in(sound, quant) or _output_in(sound, "F32")
    paths = built.paths if built else (folder / "baseline.gguf",)
    try:
        if built is None:
            write_scratch_model(model, vocabulary_keys(metadata), quant, paths[0], threads)
        with step(f"Running the {quant} baseline"):
            answers = keep_answers(evaluation, evaluation.answers(paths, threads), folder)
            predicts = (
                _predicts_prose(source, resources, model, answers, paths)
                if evaluation.predicts_tokens
                else None
            )
            importance = {}
            if with_importance and predicts is not False:
                importance = own_importance(paths[0], model, _other_ids(source, model), threads)
    except (ChildFailed, BadResults) as error:
        return f"The {quant} baseline does not run: {error.cause}"
    distance = _distance_of_base(
        source, metadata, resources.threads, model, quant, answers, folder / "baseline.gguf"
    )
    (folder / "baseline.gguf").unlink(missing_ok=True)  # The right quants need its room.
    return Baseline(built.quant if built else quant, built, answers, predicts, importance, distance)


def _other_ids(source: Source, model: MappedModel) -> list[int]:
    """The starts of several texts that no quant is scored on."""
    text = "\n\n".join(text[:CHARACTERS_OF_EACH_TEXT] for text in natural_texts().values())
    return source.encode(text)[: min(IMPORTANCE_TOKENS, model.setting("context_length"))]


def _output_in(outputs: Sequence[Output], quant: str) -> Output | None:
    return next((output for output in outputs if output.quant == quant), None)


def _distance_of_base(
    source: Source,
    metadata: Metadata,
    threads: int,
    model: MappedModel,
    quant: str,
    answers: KeptAnswers,
    path: Path,
) -> float | None:
    if not (source.base and model.base) or not answers.evaluation.predicts_tokens:
        return None
    try:
        base = model.base()
        untrained = before_training(model, base)
        if not untrained:
            raise SourceError("Its tensors have other names or shapes.")
        for name in base.weight_files:
            source.base.fetch(name)
        write_scratch_model(untrained, vocabulary_keys(metadata), quant, path, threads)
        with step("Running the base of the fine-tune"):
            return float(compare_answers(answers, answers.evaluation.answers([path], threads))["kl"])
    except (ChildFailed, SourceError) as error:
        warn(f"The fine-tune was not compared with its base. {error.cause}")
        return None


def _predicts_prose(
    source: Source, resources: Resources, model: MappedModel, answers: KeptAnswers, paths: Sequence[Path]
) -> bool:
    if answers.evaluation.texts.count(PROSE) >= PROSE_TOKENS:
        return predicts_prose(answers.perplexity(PROSE), model.embedding_rows)
    prose = make_evaluation(
        model.kind, Header(model.metadata), {PROSE: builtin_prose()}, source.encode, PROSE_TOKENS
    )
    with scratch_folder(resources.scratch) as folder:
        answers = keep_answers(prose, prose.answers(paths, resources.threads), folder)
    return predicts_prose(answers.perplexity(), model.embedding_rows)


def _first_fitting(model: MappedModel, quants: Sequence[str], memory: int) -> str | None:
    return next((quant for quant in quants if fits(model, estimated_size(model, quant), memory)), None)


def _logit_bytes(model: MappedModel | None, rows: int) -> int:
    if model and predicts_tokens(model.kind):
        return 4 * rows * model.embedding_rows
    return 0

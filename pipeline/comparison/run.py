"""A comparison from its start to its end. What the headers can show comes before any download."""

from collections.abc import Sequence
from pathlib import Path

from ...core.errors import GgufpressError, UsageError
from ...formats import vocab as keys
from ...formats.comparison import ComparedFile, Comparison, Standing
from ...formats.gguf_set import GgufSet
from ...formats.header import Header
from ...measure.evaluation import builtin_texts, make_evaluation
from ...measure.own_texts import OwnTexts, read_own_texts
from ...measure.paired import Measured, pair_with_best
from ...runtime.library import runtime_version
from ...validate.subject import Subject
from ..existing.diagnosis import Auditor
from ..existing.files import ExistingFile
from ..request import Request
from ..source_text import gate_subject
from ..stages.model import Model
from .downloads import download_size, on_disk, require_disk
from .identity import other_norms, other_sizes, other_vocabulary, other_weights
from .reference import Reference, disk_of_reference, open_reference, runnable
from .trial import Trial, run_baseline

# The baseline's answers wait on disk with so many bytes for each logit.
BYTES_A_LOGIT = 2


def compare_files(
    files: Sequence[ExistingFile], baseline: GgufSet | None, auditor: Auditor, model: Model, scratch: Path
) -> Comparison:
    request, threads = auditor.request, auditor.request.options.thread_count
    assert model.mapped
    texts = _texts(request, model)
    misfit = baseline and _misfit(baseline, model)
    if baseline and misfit:
        raise UsageError(
            f"The baseline {baseline.file_name} is not of this source. {misfit[1]}", "Name another."
        )
    rows = {file.path: _judged_by_header(file, model, auditor) for file in files}
    fitting = [file for file in files if rows[file.path].standing == "ranked"]
    if not fitting:
        reasons = "\n".join(f"{row.path}: {row.reason}" for row in rows.values())
        raise UsageError(
            f"No file is a whole one of {request.checkpoint.origin.id}.\n{reasons}", "Check --source."
        )

    scored = len(texts.evaluation.texts)
    answers = scored * model.mapped.embedding_rows * BYTES_A_LOGIT * texts.evaluation.predicts_tokens
    held, passing = disk_of_reference(request, model, baseline)
    require_disk(held + answers, [passing, *map(download_size, fitting)], request.options.max_disk, scratch)
    reference = open_reference(request, model, baseline, scratch)
    with runnable(reference, model, scratch, threads) as paths:
        trial = run_baseline(paths, texts.evaluation, texts.calls, scratch, threads)

    subject = gate_subject(request, model.text, scratch).with_model(reference.model)
    measured = []
    for file in fitting:
        rows[file.path], found = _measure(file, rows[file.path], reference, trial, subject)
        measured += [found] if found else []
    for each in measured:
        rows[each.name] = rows[each.name].model_copy(update={"pairing": pair_with_best(each, measured)})
    return Comparison(
        source=request.checkpoint.origin.id,
        baseline=reference.name,
        runtime=runtime_version(),
        threads=threads,
        scored_tokens=scored,
        calls=len(trial.calls) if texts.calls else None,
        files=tuple(sorted(rows.values(), key=lambda row: (row.standing != "ranked", -row.size))),
        notes=_notes(reference, texts, trial),
    )


def _texts(request: Request, model: Model) -> OwnTexts:
    assert model.mapped
    options, text, kind = request.options, model.text, model.mapped.kind
    header = Header(model.mapped.metadata)
    if options.texts:
        paths = [Path(name).expanduser() for name in options.texts]
        return read_own_texts(paths, kind, header, text.tokenizer, text.roles.stops.reasons, options.tokens)
    return OwnTexts(
        make_evaluation(kind, header, builtin_texts(kind, text.tokenizer), text.encode, options.tokens), ()
    )


def _misfit(file: GgufSet, model: Model) -> tuple[Standing, str] | None:
    assert model.mapped
    tokens = other_vocabulary(file, model.metadata[keys.TOKENS].data, model.text.tokenizer)
    if tokens:
        return "another vocabulary", tokens
    sizes = other_sizes(file, model.mapped)
    return ("another model", sizes) if sizes else None


def _judged_by_header(file: ExistingFile, model: Model, auditor: Auditor) -> ComparedFile:
    row = ComparedFile(path=file.path, size=file.size)
    try:
        file.require_whole()
        misfit = _misfit(file, model)
        if misfit:
            return _unranked(row, *misfit)
        found = auditor.diagnose(file)
    except GgufpressError as error:
        return _unranked(row, "failed", error.cause)
    return row.model_copy(update={"audit": found.advice, "audit_reason": found.reason})


def _measure(
    file: ExistingFile, row: ComparedFile, reference: Reference, trial: Trial, subject: Subject
) -> tuple[ComparedFile, Measured | None]:
    """One file's failure is its own result, and stops no other."""
    try:
        other = other_norms(file, reference.model)
        if other:
            return _unranked(row, "another model", other), None
        with on_disk(file, subject.resources.scratch) as output:
            other = other_weights(output, subject) if reference.is_exact else ""
            if other:
                return _unranked(row, "another model", other), None
            row, distances = trial.run(output, row)
    except GgufpressError as error:
        return _unranked(row, "failed", error.cause), None
    return row, Measured(row.path, row.size, distances)


def _unranked(row: ComparedFile, standing: Standing, reason: str) -> ComparedFile:
    return row.model_copy(update={"standing": standing, "reason": reason})


def _notes(reference: Reference, texts: OwnTexts, trial: Trial) -> tuple[str, ...]:
    notes = []
    if not reference.is_exact:
        notes.append(
            "The baseline is a quant itself. So only the files' sizes, tokens and norms show that they are "
            "of its model, and a merged adapter would pass for that."
        )
    if texts.calls and not trial.calls:
        notes.append("The baseline called no tool where the chats do, so there were no calls to compare.")
    return tuple(notes)

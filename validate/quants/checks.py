"""The checks of each output: `loads`, `read_back` and `quality`. One run of a file serves two of them."""

from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

from ...core.child import ChildFailed
from ...core.documents import read_user_text
from ...core.errors import SourceError
from ...core.events import step
from ...core.files import scratch_folder
from ...formats.header import Header, Metadata
from ...formats.mapped import MappedModel, ModelKind
from ...formats.output import Output
from ...formats.report import Check, Status
from ...recipes.quant_tables import QUALITY_TOKENS, QualityTable
from .baseline import Baseline, find_baseline, fits, scratch_bytes
from .quality import is_trained, judge, measured
from .read_back import read_back
from .stored import StoredOutput, open_output
from .trial import BadResults, Encoder, Trial, kind_of_file, make_trial

__all__ = ["CHECK_NAMES", "is_trained", "quant_checks", "scratch_bytes"]

CHECK_NAMES = ("loads", "read_back", "quality")
SHORT_RUN_TOKENS = 32
UNMAPPED = "ggufpress cannot map this source's weights, so there is nothing to compare the file with."


def quant_checks(
    model: MappedModel | None,
    outputs: Sequence[Output],
    *,
    vocab: Metadata,
    encode: Encoder,
    quality: QualityTable,
    scratch: Path,
    threads: int,
    memory: int,
    known: Sequence[Check] = (),
) -> list[Check]:
    """One check of each name for each output.

    `known` has the checks of outputs that were gated earlier. If a new, smaller file shows one of those to
    be bad, a failed `quality` check with that output's `files` is among the results too.
    """
    checks, opened = _open_all(outputs)
    if model and opened:
        checks += read_back(model, opened, threads)
    else:
        checks += [_check("read_back", "not_run", UNMAPPED, stored.output) for stored in opened]
    runnable = [stored for stored in opened if fits(model, stored.output.size, memory)]
    for output in (stored.output for stored in opened if stored not in runnable):
        reason = f"{output.quant} is too large to run in the {memory / 2**20:,.0f} MiB of memory allowed."
        checks += [_check(name, "not_run", reason, output) for name in ("loads", "quality")]
    if model and runnable:
        damaged = {check.files for check in checks if check.status == "failed"}
        sound = [stored.output for stored in runnable if stored.output.names not in damaged]
        trial, prose = _trials(model, encode, quality)
        with scratch_folder(scratch) as folder:
            baseline = find_baseline(
                model, sound, trial, prose, vocab, folder, threads=threads, memory=memory
            )
            checks += _run_all(runnable, model.kind, encode, trial, baseline, threads)
    else:
        for stored in runnable:
            checks += _load_only(stored, kind_of_file(stored.header), encode, UNMAPPED, threads)
    fresh = [check for check in checks if check.name == "quality" and check.figures]
    checks = [check for check in checks if check not in fresh] + judge(fresh, known, quality)
    order = {output.names: index for index, output in enumerate(outputs)}
    return sorted(
        checks, key=lambda check: (CHECK_NAMES.index(check.name), order.get(check.files, len(order)))
    )


def _open_all(outputs: Sequence[Output]) -> tuple[list[Check], list[StoredOutput]]:
    """The outputs that have tensors to judge, and all checks of the others."""
    checks, opened = [], []
    for output in outputs:
        try:
            stored = open_output(output)
        except SourceError as error:
            checks += [_check(name, "failed", error.cause, output) for name in ("loads", "read_back")]
            checks.append(_check("quality", "not_run", f"{output.quant} does not load.", output))
            continue
        if stored.tensors or stored.header.get("split.tensors.count"):
            opened.append(stored)
        else:
            checks += [_check(name, "not_run", "The file has no tensors.", output) for name in CHECK_NAMES]
    return checks, opened


def _prose() -> str:
    return (files(__name__.rsplit(".", 2)[0]) / "texts" / "prose.txt").read_text("utf-8")


def _trials(model: MappedModel, encode: Encoder, table: QualityTable) -> tuple[Trial, Trial]:
    """What the quants are compared on, and the ordinary prose that tells whether the model is trained."""
    header, text = Header(model.metadata), read_user_text(table.text) if table.text else _prose()
    return (
        make_trial(model.kind, header, text, encode, table.tokens),
        make_trial(model.kind, header, _prose(), encode, QUALITY_TOKENS),
    )


def _run_all(
    outputs: Sequence[StoredOutput],
    kind: ModelKind,
    encode: Encoder,
    trial: Trial,
    baseline: Baseline | str,
    threads: int,
) -> list[Check]:
    checks = []
    with step("Running each quant", len(outputs)) as advance:
        for stored in outputs:
            if isinstance(baseline, Baseline):
                checks += _measure(stored, trial, baseline, threads)
            else:
                checks += _load_only(stored, kind, encode, baseline, threads)
            advance(1)
    return checks


def _measure(stored: StoredOutput, trial: Trial, baseline: Baseline, threads: int) -> list[Check]:
    output = stored.output
    answers = baseline.answers() if output == baseline.source else trial.answers(output.paths, threads)
    try:
        distance = trial.distance(baseline.answers(), answers)
    except (ChildFailed, BadResults) as error:
        return _does_not_run(output, error.cause)
    return [_runs(output, trial), measured(stored, distance, trial, baseline)]


def _load_only(
    stored: StoredOutput, kind: ModelKind, encode: Encoder, reason: str, threads: int
) -> list[Check]:
    trial = make_trial(kind, stored.header, _prose(), encode, SHORT_RUN_TOKENS)
    try:
        list(trial.answers(stored.output.paths, threads))
    except (ChildFailed, BadResults) as error:
        return _does_not_run(stored.output, error.cause)
    return [_runs(stored.output, trial), _check("quality", "not_run", reason, stored.output)]


def _runs(output: Output, trial: Trial) -> Check:
    summary = f"{output.quant} loads with its weights and gives finite results on {trial.tokens:,} tokens."
    return Check(
        name="loads", status="passed", summary=summary, files=output.names, figures={"tokens": trial.tokens}
    )


def _does_not_run(output: Output, cause: str) -> list[Check]:
    return [
        _check("loads", "failed", cause, output),
        _check("quality", "not_run", f"{output.quant} does not run.", output),
    ]


def _check(name: str, status: Status, summary: str, output: Output) -> Check:
    effect = "weights" if status == "failed" else None
    return Check(name=name, status=status, summary=summary, files=output.names, effect=effect)

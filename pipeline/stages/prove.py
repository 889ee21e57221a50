"""Stages: the gate, on the vocabulary, the projector, the mapping and each step's files.

Each takes the report so far and returns a longer one. The first failure ends the build with `GateError`.
For `convert`, which has no gate, each returns the report as it was.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ...convert.checkpoint.config import UnmappedSettingError
from ...core.cache import remembered
from ...core.files import write_atomically
from ...core.source import read_range
from ...formats.header import encode_header
from ...formats.manifest import encode_record
from ...formats.report import Check, GateError, Report
from ...hub.destination import changed_after_gate
from ...hub.report_page import render_report
from ...validate.definition import Stage
from ...validate.gate import (
    make_report,
    require_pass,
    require_publishable,
    run_checks,
    with_absent,
    with_parts_required,
    with_reference,
    with_required,
    with_unreached,
    with_waivers,
)
from ...validate.quants.streamed import checks_not_run, read_back_shard, with_shards_joined
from ...validate.subject import Subject
from ...validate.vocab.remembered import verdict_key
from ..release.artifact import LORA, PROJECTOR
from ..release.carried import carried_mapping, carried_weights
from ..release.contents import REPORT_HTML, REPORT_JSON
from ..request import Request
from ..source_text import gate_subject
from .find_work import Work
from .model import Model
from .plan import Plan, Shard, Step
from .projector import or_left_out
from .reserve import Schedule
from .write import WrittenStep

FAILED = "failed"


def subject_of(request: Request, model: Model, scratch: Path) -> Subject:
    subject = gate_subject(request, model.text, scratch)
    return subject.with_model(model.mapped).with_built(metadata=model.metadata, planned=True)


def prove_vocabulary(work: Work, model: Model, schedule: Schedule) -> Report:
    """Needs no tensor, so it can refuse a source before its weights are downloaded."""
    report = make_report(work.request.checkpoint.origin.id, (), (), (*model.notes, *schedule.notes))
    if not work.gated:
        return report
    subject = subject_of(work.request, model, work.scratch)
    report = with_reference(report, subject.source)
    return _add_checks(report, work, [*_vocabulary_checks(subject), *run_checks(subject, ["chat"])])


def prove_projector(work: Work, model: Model, projector: Path | None, report: Report) -> Report:
    if not projector:
        return report
    subject = subject_of(work.request, model, work.scratch).with_built(projector=projector)
    with or_left_out():
        return _run(report, work, subject, ["vision"])


def mapping_as_proved(work: Work, model: Model) -> list[Check] | None:
    """The results of an earlier release, if they still hold."""
    if not work.gated or not model.mapped or model.mapped.scripted:
        return None
    return carried_mapping(work.releases, work.request, work.artifacts, model.mapped, model.metadata)


def prove_mapping(work: Work, model: Model, carried: list[Check] | None, report: Report) -> Report:
    if carried:
        return _add_checks(report, work, carried)
    if not model.mapped:
        return report.model_copy(update={"checks": with_unreached(report.checks, "The file has no tensors.")})
    subject = subject_of(work.request, model, work.scratch).with_model(model.whole or model.mapped)
    report = _run(report, work, subject, ["mapping"])
    if work.gated and isinstance(work.request.converter.native_refusal, UnmappedSettingError):
        # The converter passes over many a setting in silence.
        require_pass(report.model_copy(update={"checks": with_required(report.checks, ["source_outputs"])}))
    return report


def prove_step(work: Work, model: Model, step: Step, written: WrittenStep, report: Report) -> Report:
    if not work.gated:
        return report
    report = _with_notes(report, written.notes)
    subject = subject_of(work.request, model, work.scratch).with_outputs(step.outputs)

    def with_results_so_far(**built: Path) -> Subject:
        return subject.with_built(**built).with_earlier([*work.kept_checks, *report.checks])

    for output in step.outputs:
        report = _with_files(report, output.names)
    carried = _weights_as_proved(work, model, step)
    if carried:
        report = _add_checks(_run(report, work, with_results_so_far(), ["header"]), work, carried)
        report = _run(report, work, with_results_so_far(), [s for s in step.stages if s == "generation"])
    else:
        if model.mapped and "weights" in step.stages:
            work.request.checkpoint.fetch_weights(model.mapped)
        report = _run(report, work, with_results_so_far(), step.stages)
    lora = step.path_of(LORA)
    if lora:
        report = _with_files(report, [lora.name])
        report = _run(report, work, with_results_so_far(lora=lora), ["adapter"])
    projector = step.path_of(PROJECTOR)
    if projector:
        report = _with_files(report, [projector.name])
        report = _run(report, work, with_results_so_far(projector=projector), ["projector"])
    for draft in (file for file in step.files if file.entry.role == "draft"):
        report = _with_files(report, [draft.path.name])
        report = _run(report, work, with_results_so_far(draft=draft.path), ["draft"])
    if step.disk_to_run:
        report = _add_checks(report, work, checks_not_run(subject, step.disk_to_run))
    if step.shard:
        report = _prove_shard(work, subject, step.shard, report)
    return report


def _weights_as_proved(work: Work, model: Model, step: Step) -> list[Check] | None:
    """Quants are also held to each other, so either all of a step's results stand, or none."""
    if not model.mapped or "weights" not in step.stages:
        return None
    artifacts, checks = {artifact.label: artifact for artifact in work.artifacts}, []
    for output in step.outputs:
        carried = carried_weights(work.releases, work.request, artifacts[output.quant], model.mapped, output)
        if not carried:
            return None
        checks += carried
    return checks


def finish_report(work: Work, plan: Plan, report: Report) -> Report:
    """When all steps are done: one result for each quant that was read back in shards, and `--require`."""
    checks = report.checks
    for quant in dict.fromkeys(step.shard.quant for step in plan.steps if step.shard):
        checks = with_shards_joined(checks, quant)
    report = report.model_copy(update={"checks": checks})
    prove_required(work, report)
    return report


def prove_required(work: Work, report: Report | None) -> None:
    """`--require` holds for the verdicts that are kept from earlier runs too."""
    required = work.request.options.require
    if not work.gated or not required:
        return
    report = report or make_report(work.request.checkpoint.origin.id, (), (), ())
    # Of a check of all files, this run's result replaces the kept one.
    kept = [check for check in work.kept_checks if check.files or not report.checks]
    checks = with_required(with_absent([*kept, *report.checks], required), required)
    require_pass(report.model_copy(update={"checks": checks}))


@contextmanager
def failure_reported(out: Path) -> Iterator[None]:
    """Keep the report of a failed gate apart from the last good build, until a build passes."""
    try:
        yield
    except GateError as error:
        if not error.report:
            raise
        write_atomically(out / FAILED / REPORT_JSON, encode_record(error.report))
        write_atomically(out / FAILED / REPORT_HTML, render_report(error.report).encode())
        raise GateError(
            error.cause, f"{error.advice}\nThe report is {out / FAILED / REPORT_HTML}.", error.report
        ) from None
    with suppress(OSError):
        for name in (REPORT_JSON, REPORT_HTML):
            (out / FAILED / name).unlink()
        (out / FAILED).rmdir()


def _vocabulary_checks(subject: Subject) -> list[Check]:
    """Those of a sibling model, if the same header passed for the same tokenizer in the same runtimes."""

    def probe() -> list[dict[str, Any]]:
        return [check.model_dump(mode="json") for check in run_checks(subject, ["vocabulary"])]

    def needs_no_waiver(results: list[dict[str, Any]]) -> bool:
        for check in map(Check.model_validate, results):
            if check.status not in ("passed", "limited") or any(limit.material for limit in check.limits):
                return False
        return True

    source = subject.source
    if not source.has_checkpoint:  # The key is made of a tokenizer's files.
        return list(run_checks(subject, ["vocabulary"]))
    key = verdict_key(source.files, source.vocab_source, subject.built.metadata)
    others = [runtime.name for runtime in subject.resources.other_runtimes]
    results = remembered(["vocabulary verdict", key, others], probe, keep_if=needs_no_waiver)
    return [Check.model_validate(check) for check in results]


def _prove_shard(work: Work, subject: Subject, shard: Shard, report: Report) -> Report:
    if shard.sent:
        return _add_checks(_with_notes(report, shard.sent.notes), work, [shard.sent.read_back])
    file = shard.file
    assert subject.source.model and file.header
    check = read_back_shard(subject.source.model, shard.quant, file.path, subject.resources)
    # The first step judged the planned header, so the written one must be the same.
    judged = encode_header(file.header)
    if read_range(file.path, 0, len(judged)) != judged:
        raise changed_after_gate(file.path)
    return _add_checks(report, work, [check])


def _with_files(report: Report, names: Iterable[str]) -> Report:
    return report.model_copy(update={"files": (*report.files, *names)})


def _with_notes(report: Report, notes: Iterable[str]) -> Report:
    return report.model_copy(update={"notes": tuple(dict.fromkeys([*report.notes, *notes]))})


def _run(report: Report, work: Work, subject: Subject, stages: Sequence[Stage]) -> Report:
    if not work.gated or not stages:
        return report
    return _add_checks(report, work, run_checks(subject, stages))


def _add_checks(report: Report, work: Work, found: Iterable[Check]) -> Report:
    """Stops the build at a failure, or at a check that publishing needs and that did not run."""
    checks = with_waivers(found, work.request.recipe.waivers)
    checks = with_parts_required(with_required(checks, work.request.options.require))
    # A quant's `quality` comes again, failed, if a later batch holds a smaller quant that outdoes it.
    again = {(check.name, check.files, check.runtime) for check in checks}
    earlier = [check for check in report.checks if (check.name, check.files, check.runtime) not in again]
    report = report.model_copy(update={"checks": (*earlier, *checks)})
    require_pass(report)
    if work.publication:
        require_publishable(checks)
    return report

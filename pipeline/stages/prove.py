"""Stages: the gate, on the vocabulary, on the mapping and on each batch. Each adds to the report."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path

from ...convert.checkpoint.config import UnmappedSettingError
from ...core import events
from ...core.cache import read_cached, write_cached
from ...core.digests import digest_of
from ...core.files import write_atomically
from ...formats.manifest import encode_record
from ...formats.mapped import MappedModel
from ...formats.report import Check, GateError, Report
from ...hub.report_page import render_report
from ...validate.definition import Stage
from ...validate.gate import (
    make_report,
    require_pass,
    require_publishable,
    run_checks,
    with_absent,
    with_parts_required,
    with_required,
    with_unreached,
    with_waivers,
)
from ...validate.subject import Subject
from ...validate.vocab.remembered import verdict_key
from ..release.artifact import PROJECTOR
from ..release.contents import REPORT_HTML, REPORT_JSON
from .download import download_weights
from .find_work import Work
from .plan import Plan
from .projector import or_left_out, projector_name, write_projector_of
from .write import Batch

FAILED = "failed"


def prove_vocabulary(plan: Plan, work: Work) -> Report:
    """Needs no tensor, so it can refuse a source before its weights are downloaded."""
    report = make_report(plan.source.origin.id, (), (), plan.notes)
    if not work.gated:
        return report
    return add_checks(report, work, [*_vocabulary_checks(plan.subject), *run_checks(plan.subject, ["chat"])])


def _vocabulary_checks(subject: Subject) -> Sequence[Check]:
    """Those of a sibling model, if the same header passed for the same tokenizer in the same runtimes."""
    others = [runtime.name for runtime in subject.other_runtimes]
    key = digest_of(verdict_key(subject.files, subject.vocab_source, subject.metadata), others)
    if known := read_cached("vocabularies", key):
        events.note("This very vocabulary has been proved before.")
        return [Check.model_validate(check) for check in known]
    checks = run_checks(subject, ["vocabulary"])
    is_felt = any(limit.material for check in checks for limit in check.limits)  # Then a waiver decides.
    if all(check.status in ("passed", "limited") for check in checks) and not is_felt:
        write_cached("vocabularies", key, [check.model_dump(mode="json") for check in checks])
    return checks


def make_projector(plan: Plan, work: Work, model: MappedModel | None, report: Report) -> Report:
    """Before the quants, so that a fault in it shows early. `write_batch` picks it up."""
    if PROJECTOR not in plan.files:
        return report
    source = plan.source
    write_projector_of(source, path := work.scratch / projector_name(source))
    with or_left_out():
        return _add(report, work, replace(plan.subject, model=model, projector=path), ["vision"])


def prove_mapping(plan: Plan, work: Work, model: MappedModel | None, report: Report) -> Report:
    if not model:
        return report.model_copy(update={"checks": with_unreached(report.checks, "The file has no tensors.")})
    if work.gated:
        download_weights(plan, model)
    report = _add(report, work, replace(plan.subject, model=model), ["mapping"])
    if work.gated and isinstance(plan.source.native_refusal, UnmappedSettingError):
        # The converter passes over many a setting in silence.
        require_pass(report.model_copy(update={"checks": with_required(report.checks, ["source_outputs"])}))
    return report


def prove_files(
    plan: Plan, work: Work, model: MappedModel | None, batch: Batch, report: Report, *, hollow: bool = False
) -> Report:
    """The outputs may be `hollow`: headers, whose tensors are read back later and never run."""
    if not work.gated:
        return report
    stages: list[Stage] = ["header"]
    if model and not hollow:
        # One greedy chat is enough for a release.
        stages += ["weights"] if report.files else ["weights", "generation"]
    subject = replace(plan.subject, model=model, earlier=[*work.kept_checks, *report.checks])
    subject = subject.with_outputs(batch.outputs)
    names = chain(report.files, *(output.names for output in batch.outputs))
    report = make_report(report.source, names, report.checks, [*report.notes, *batch.notes])
    if batch.outputs:
        report = _add(report, work, subject, stages)
    if batch.lora:
        report = report.model_copy(update={"files": (*report.files, batch.lora.name)})
        report = _add(report, work, replace(subject, lora=batch.lora), ["adapter"])
    if batch.projector:
        report = report.model_copy(update={"files": (*report.files, batch.projector.name)})
        subject = replace(subject, projector=batch.projector, earlier=[*work.kept_checks, *report.checks])
        report = _add(report, work, subject, ["projector"])
    return report


def prove_required(work: Work, report: Report | None) -> None:
    """`--require` holds for the verdicts that are kept from earlier runs too."""
    required = work.source.options.require
    if work.gated and required:
        report = report or make_report(work.source.origin.id, (), (), ())
        # Of a check of all files, this run's result replaces the kept one.
        kept = [check for check in work.kept_checks if check.files or not report.checks]
        checks = with_required(with_absent([*kept, *report.checks], required), required)
        require_pass(report.model_copy(update={"checks": checks}))


def _add(report: Report, work: Work, subject: Subject, stages: Sequence[Stage]) -> Report:
    return add_checks(report, work, run_checks(subject, stages)) if work.gated else report


def add_checks(report: Report, work: Work, found: Iterable[Check]) -> Report:
    """Stops the build at a failure, or at a check that publishing needs and that did not run."""
    checks = with_waivers(found, work.source.recipe.waivers)
    checks = with_parts_required(with_required(checks, work.source.options.require))
    # A quant's `quality` comes again, failed, if a later batch holds a smaller quant that outdoes it.
    again = {(check.name, check.files, check.runtime) for check in checks}
    earlier = [check for check in report.checks if (check.name, check.files, check.runtime) not in again]
    report = report.model_copy(update={"checks": (*earlier, *checks)})
    require_pass(report)
    if work.publication:
        require_publishable(checks)
    return report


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

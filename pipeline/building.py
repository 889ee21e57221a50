"""`build` and `convert`: bring a build folder up to date."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from ..core import events
from ..core.errors import UsageError, system_errors_explained
from ..core.files import write_atomically
from ..formats.manifest import Manifest, encode_record
from ..formats.report import GateError, Report
from ..hub.folder_destination import FolderDestination, open_folder
from ..hub.report_page import render_report
from .handover import REPORT_HTML, REPORT_JSON, hand_over
from .inputs import Inputs
from .job import VOCAB, open_job
from .options import BuildOptions, PathLike, reject_unknown
from .production import Order, produce
from .release import Release, join, select
from .staleness import assess, stale_file, stale_verdict

FAILED = "failed"


def build(source: PathLike, **options: Unpack[BuildOptions]) -> Report:
    """Check, download, convert and validate. A failed gate raises `GateError`, with the report."""
    report = _update(source, options, gated=True).report
    assert report
    return report


def convert(source: PathLike, **options: Unpack[BuildOptions]) -> Manifest:
    """`build` without the gate. The files cannot be published until they have passed it."""
    return _update(source, options, gated=False)


@system_errors_explained()
def _update(source: PathLike, options: BuildOptions, *, gated: bool) -> Manifest:
    reject_unknown(options, BuildOptions)
    job = open_job(source, options)
    with open_folder(job.out) as folder:
        return update_folder(folder, Inputs(job), Order(job.quants, gated=gated))


def update_folder(folder: FolderDestination, inputs: Inputs, order: Order) -> Manifest:
    """Make whichever of the ordered quants are stale. Others stay for as long as they are current."""
    old = Release.found_in(folder.files)
    extra = _still_current(old, inputs, order.quants) if old else []
    stale = assess(old, inputs, order.quants, gated=order.gated, repo=None)
    stale = replace(stale, remove=tuple(quant for quant in stale.remove if quant not in extra))
    if old and not stale.reasons:
        events.note(f"Nothing to do: {folder.address} is up to date.")
        return old.manifest
    for reason in stale.reasons if old else ():
        events.note(f"{reason}.")
    kept = _kept(old, inputs, [*extra, *(q for q in order.quants if q not in stale.redo)]) if old else None
    folder.prove_access()
    manifest = kept
    if stale.redo:
        known = [*order.known, *(kept.report.checks if kept and kept.report else ())]
        releases = [old, *order.releases] if old else order.releases
        order = replace(order, quants=tuple(stale.redo), releases=releases, known=known)
        with failure_reported(folder.folder):
            manifest = join(produce(inputs, order, folder, folder.scratch), kept)
    assert manifest
    hand_over(manifest, inputs, folder, old)
    made = ["The vocabulary" if quant == VOCAB else quant for quant in manifest.quants]
    events.note(f"{', '.join(made)} {'is' if len(made) == 1 else 'are'} in {folder.address}.")
    return manifest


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


def _still_current(old: Release, inputs: Inputs, wanted: Sequence[str]) -> list[str]:
    others = [quant for quant in old.manifest.quants if quant not in (*wanted, VOCAB)]
    if inputs.job.options.get("prune"):
        others = [quant for quant in others if quant in inputs.job.quants]
    if others and VOCAB in wanted:
        raise UsageError(
            f"The build folder holds {', '.join(others)}, which a vocabulary alone would replace.",
            "Give --vocab-only another --out, or pass --prune.",
        )
    return [quant for quant in others if inputs.job.defines(quant) and not stale_file(old, inputs, quant)]


def _kept(old: Release, inputs: Inputs, quants: Sequence[str]) -> Manifest:
    """These quants of the old build, without any verdict that no longer holds."""
    lapsed = {quant for quant in quants if stale_verdict(old, inputs, quant)}
    files = tuple(
        e.model_copy(update={"verdict": None}) if e.quant in lapsed else e for e in old.manifest.files
    )
    return select(old.manifest.model_copy(update={"files": files}), quants)

"""The stages in their order. `build`, `convert`, `publish` and `republish` are all this one function.

A build first finds out, then decides, and then only carries out. What needs no weights comes first, so that a
source that would fail is refused before they are downloaded. Each stage takes values and returns one.
"""

from functools import partial

from ...formats.manifest import FileEntry, Manifest
from ..release.artifact import PROJECTOR
from ..request import Request
from .calibrate import calibrate
from .commit import Committed, commit, make_manifest
from .download import download, weights_within
from .drafts import make_drafts
from .find_work import Work, find_work
from .fit import fit
from .headers import expected_headers
from .model import open_model
from .plan import make_plan
from .projector import make_projector
from .prove import (
    failure_reported,
    finish_report,
    mapping_as_proved,
    prove_mapping,
    prove_projector,
    prove_required,
    prove_step,
    prove_vocabulary,
)
from .reserve import reserve
from .round import round_tensors
from .stage import stage_step, uploading_meanwhile
from .write import write_step


def run(request: Request, *, gated: bool = True, to: str | None = None) -> Committed:
    """Bring the build folder up to date and, with `to`, that destination. A failed gate is `GateError`."""
    with request.in_runtime(), find_work(request, gated, to) as work:
        if not work.artifacts:
            prove_required(work, None)
            return commit(work, None)
        with failure_reported(request.out):
            made = _make_files(work)
        return commit(work, made)


def _make_files(work: Work) -> Manifest:
    """Make, prove and stage all that is stale. Nobody sees any of it until the commit."""
    with open_model(work.request, work.scratch) as model:
        # Find out.
        expected = expected_headers(work.request, model, work.artifacts, work.scratch)
        schedule = reserve(work, model, expected)
        report = prove_vocabulary(work, model, schedule)
        with weights_within(schedule.weights_room_while_proving, work, model):
            carried = mapping_as_proved(work, model)
            model = download(work, model, expected, is_proved=bool(carried))
            projector = make_projector(work)
            report = prove_projector(work, model, projector, report)
            report = prove_mapping(work, model, carried, report)
            companions = make_drafts(work, model, partial(run, gated=work.gated))
            companions |= {PROJECTOR: projector} if projector else {}
            statistics = calibrate(work, model, expected)
            fitted = fit(work, model, statistics)

        # Decide.
        plan = make_plan(work, model, expected, schedule, companions, statistics, fitted)

        # Carry out.
        staged: list[FileEntry] = []
        with weights_within(schedule.weights_room_while_writing, work, model):
            rounded = round_tensors(statistics, plan)
            for step in plan.steps:
                written = write_step(work, model, statistics, rounded, step)
                with uploading_meanwhile(work, step, written):
                    report = prove_step(work, model, step, written, report)
                staged += stage_step(work, step, written, report)
        report = finish_report(work, plan, report)
        return make_manifest(work, model, plan, staged, report)

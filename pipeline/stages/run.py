"""The stages in their order. `build`, `convert`, `publish` and `republish` are all this one function."""

from ...hub.destination import StagedFilesGone
from ..source import Source
from .calibrate import calibrate, forget_unfinished
from .commit import Committed, commit, make_manifest, stage
from .find_work import find_work
from .fit import fit
from .plan import load_model, open_plan
from .prove import (
    failure_reported,
    make_projector,
    prove_files,
    prove_mapping,
    prove_required,
    prove_vocabulary,
)
from .reserve import reserve
from .stream import proving_within, stream_files
from .write import write_batch


def run(source: Source, *, gated: bool = True, to: str | None = None) -> Committed:
    """Bring the build folder up to date and, with `to`, that destination. A failed gate is `GateError`."""
    with source.in_runtime(), find_work(source, gated, to) as work:
        if not work.artifacts:
            prove_required(work, None)
            return commit(work, None)
        with failure_reported(source.out), open_plan(source, work.artifacts, work.scratch) as plan:
            batches, stream = reserve(plan, work)
            with proving_within(plan, work, stream) as plan:
                report = prove_vocabulary(plan, work)
                model = load_model(plan)
                report = make_projector(plan, work, model, report)
                report = prove_mapping(plan, work, model, report)
                matrix = calibrate(plan, work, model)
                plan = fit(plan, work, model, matrix)
            staged = stage(work, matrix.files if matrix else {})
            if stream and model:
                sent, report = stream_files(plan, work, model, matrix, report, stream)
                staged += sent
            for artifacts in () if stream else batches:
                batch = write_batch(plan, work, model, matrix, artifacts)
                report = prove_files(plan, work, model, batch, report)
                staged += stage(work, batch.files)
            prove_required(work, report)
        try:
            committed = commit(work, make_manifest(work, plan, model, staged, report))
        except StagedFilesGone:
            forget_unfinished(source)
            raise
        forget_unfinished(source)
        return committed

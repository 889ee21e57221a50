"""What `publish` would send and remove, found without building anything or changing any place."""

import hashlib
from collections.abc import Iterator

from ...convert.quantize.sampled_text import builtin_text
from ...core.files import scratch_folder
from ...formats.manifest import MANIFEST, FileEntry, Manifest
from ...formats.mapped import predicts_tokens
from ...formats.outcomes import PlannedFile, Publication
from ...hub.folder_destination import FolderDestination
from ...hub.plot import PLOT
from ..release.artifact import DOCUMENT, IMATRIX
from ..release.contents import REPORT_HTML, REPORT_JSON, kind_of
from ..release.destinations import look_at_destination, require_ownership
from ..release.documents import make_documents
from ..release.inputs import STAGES
from ..release.readers import readers_of
from ..source import Source
from .commit import files_to_remove, next_manifest
from .find_work import build_update, publication_update
from .plan import Plan, open_plan


def dry_run(source: Source, address: str) -> Publication:
    """Raises what the real run would raise before it builds."""
    update = publication_update(source, look_at_destination(address, source))
    place, stale = update.place, update.stale
    outcome = Publication(
        source=source.origin, destination=address, readers=readers_of(place), reasons=stale.reasons
    )
    if not stale.reasons:
        return outcome
    made, reports = None, []
    if stale.redo:
        if not source.options.max_disk:
            build_update(source, FolderDestination(source.out), update, gated=True)
        artifacts = list(stale.redo)
        with source.in_runtime(), scratch_folder() as scratch, open_plan(source, artifacts, scratch) as plan:
            made = _planned_manifest(plan)
            has_plot = plan.subject.model and predicts_tokens(plan.subject.model.kind)
            reports = [
                REPORT_JSON,
                REPORT_HTML,
                *([PLOT] if has_plot else []),
            ]  # The gate has yet to give them.
        require_ownership(place, [entry.name for entry in made.files], source)
    manifest = next_manifest(source, update, made, publishing=True)
    documents = [*make_documents(source, place, update.old, manifest), *reports, MANIFEST]
    entries = [*(made.files if made else ()), *(DOCUMENT.entry(name, 0, "") for name in sorted({*documents}))]
    planned = [
        PlannedFile(name=entry.name, kind=kind, size=entry.size or None)
        for entry in entries
        if (kind := kind_of(entry, source))
    ]
    staying = [*(entry.name for entry in manifest.files if kind_of(entry, source)), *documents]
    removed = tuple(sorted(files_to_remove(update, staying)))
    return outcome.model_copy(update={"planned": tuple(planned), "removed": removed})


def _planned_manifest(plan: Plan) -> Manifest:
    source, model = plan.source, plan.subject.model
    assert model
    return Manifest(
        name=source.name,
        kind=model.kind,
        source=source.origin,
        tools={"ggufpress": ""},
        stages=STAGES,
        files=tuple(_planned_entries(plan, can_sample=model.kind == "causal")),
        ollama=plan.ollama,
        fitted={artifact.label: {} for artifact in plan.files if artifact.mix and artifact.mix.size},
    )


def _planned_entries(plan: Plan, *, can_sample: bool) -> Iterator[FileEntry]:
    for artifact in plan.files:
        for name, size in plan.file_sizes(artifact).items():
            yield artifact.entry(name, size, "")
    if not plan.uses_imatrix:
        return
    yield IMATRIX.entry(plan.imatrix_name, 0, "")
    table = plan.source.recipe.imatrix
    if not table.file:
        is_builtin = not can_sample and not table.calibration
        sha256 = hashlib.sha256(builtin_text().encode()).hexdigest() if is_builtin else ""
        yield IMATRIX.entry(plan.calibration_name, 0, sha256)

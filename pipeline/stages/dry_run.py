"""What `publish` would send and remove, found without building anything or changing any place."""

import hashlib
from collections.abc import Iterator

from ...calibrate.default_text import builtin_text
from ...core.files import scratch_folder
from ...formats.manifest import MANIFEST, FileEntry, Manifest
from ...formats.mapped import predicts_tokens
from ...formats.outcomes import PlannedFile, Publication
from ...hub.folder_destination import FolderDestination
from ...hub.plot import PLOT
from ..release.artifact import DOCUMENT, IMATRIX, calibration_name, imatrix_name
from ..release.contents import REPORT_HTML, REPORT_JSON, kind_of
from ..release.destinations import look_at_destination, require_ownership
from ..release.documents import make_documents
from ..release.inputs import STAGES
from ..release.readers import readers_of
from ..request import Request
from .commit import files_to_remove, next_manifest
from .find_work import build_update, publication_update
from .headers import Headers, expected_headers, file_size
from .model import Model, open_model


def dry_run(request: Request, address: str) -> Publication:
    """Raises what the real run would raise before it builds."""
    update = publication_update(request, look_at_destination(address, request))
    place, stale = update.place, update.stale
    outcome = Publication(
        source=request.checkpoint.origin,
        destination=address,
        readers=readers_of(place),
        reasons=stale.reasons,
    )
    if not stale.reasons:
        return outcome
    made, reports = None, []
    if stale.redo:
        if not request.options.max_disk:
            build_update(request, FolderDestination(request.out), update, gated=True)
        with request.in_runtime(), scratch_folder() as scratch, open_model(request, scratch) as model:
            expected = expected_headers(request, model, list(stale.redo), scratch)
        made = _planned_manifest(request, model, expected)
        reports = [REPORT_JSON, REPORT_HTML]  # The gate has yet to give them.
        if model.mapped and predicts_tokens(model.mapped.kind):
            reports.append(PLOT)
        require_ownership(place, [entry.name for entry in made.files], request)
    manifest = next_manifest(request, update, made, publishing=True)
    documents = [*make_documents(request, place, update.old, manifest), *reports, MANIFEST]
    entries = [*(made.files if made else ()), *(DOCUMENT.entry(name, 0, "") for name in sorted({*documents}))]
    planned = []
    for entry in entries:
        kind = kind_of(entry, request)
        if kind:
            planned.append(PlannedFile(name=entry.name, kind=kind, size=entry.size or None))
    staying = [*(entry.name for entry in manifest.files if kind_of(entry, request)), *documents]
    removed = tuple(sorted(files_to_remove(update, staying)))
    return outcome.model_copy(update={"planned": tuple(planned), "removed": removed})


def _planned_manifest(request: Request, model: Model, expected: Headers) -> Manifest:
    assert model.mapped
    entries = []
    for artifact, files in expected.items():
        for name, header in files.items():
            entries.append(artifact.entry(name, file_size(header), ""))
    if any(artifact.uses_imatrix for artifact in expected):
        entries += _matrix_entries(request, can_sample=model.mapped.kind == "causal")
    return Manifest(
        name=request.name,
        kind=model.mapped.kind,
        source=request.checkpoint.origin,
        tools={"ggufpress": ""},
        stages=STAGES,
        files=tuple(entries),
        ollama=model.ollama,
        fitted={artifact.label: {} for artifact in expected if artifact.mix and artifact.mix.size},
    )


def _matrix_entries(request: Request, *, can_sample: bool) -> Iterator[FileEntry]:
    yield IMATRIX.entry(imatrix_name(request), 0, "")
    table = request.recipe.imatrix
    if not table.file:
        is_builtin = not can_sample and not table.calibration
        sha256 = hashlib.sha256(builtin_text().encode()).hexdigest() if is_builtin else ""
        yield IMATRIX.entry(calibration_name(request), 0, sha256)

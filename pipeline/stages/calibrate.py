"""Stage: gather the statistics that the quants need.

The importance matrix says how much each column of a weight matters. It is read from the user's file, taken
from an earlier release, or computed from a text. The pass that computes it also rounds the tensors of the
standard mixes with compensation. If other tensors must be rounded later, the text is needed again.
"""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ...calibrate.compensation import Compensation
from ...convert.quantize.coverage import require_coverage, with_shared_entries
from ...convert.quantize.rounding import compensated_tensors
from ...convert.quantize.write import UNWEIGHED_TYPES
from ...core import events
from ...core.digests import hash_file
from ...core.errors import UsageError
from ...core.files import write_file
from ...formats.imatrix import ImportanceMatrix, read_imatrix, write_imatrix
from ...formats.manifest import FileEntry
from ..release.artifact import IMATRIX, Artifact, calibration_name, imatrix_name
from ..release.contents import SAMPLED_DATASET, UNNAMED_DATASET, may_hold_text
from ..release.inputs import has_same_matrix, has_users_text
from ..release.reuse import StoredMatrix, find_earlier, new_tensors, tensors_of
from ..release.stored import Release
from ..request import Request
from .calibration import Calibration
from .find_work import Work
from .headers import Headers, quant_headers
from .kept_types import kept_types
from .model import Model


@dataclass(frozen=True)
class Statistics:
    """`files` are the matrix and, if it may be published, its text. They wait in the scratch folder."""

    stored: StoredMatrix | None = None
    compensation: Compensation | None = None
    files: Mapping[Path, FileEntry] = field(default_factory=dict)

    @property
    def matrix(self) -> ImportanceMatrix | None:
        return self.stored.matrix if self.stored else None


@dataclass(frozen=True)
class _Found:
    """A matrix, and what is known of it. It has a `former_sha256` if it comes from an earlier release."""

    matrix: ImportanceMatrix
    made_from: str | None = None
    text: bytes | None = None
    former_sha256: str | None = None


def calibrate(work: Work, model: Model, expected: Headers) -> Statistics:
    users = [artifact for artifact in work.artifacts if artifact.uses_imatrix]
    if not model.mapped or not users:
        return Statistics()
    request = work.request
    calibration = Calibration(work, model, model.mapped)
    found = _from_earlier_release(work, users, calibration) or _from_this_command(
        users, calibration, expected
    )
    matrix = replace(found.matrix, dataset=_dataset_name(request, users[0], found.matrix))

    path = work.scratch / imatrix_name(request)
    write_imatrix(path, matrix)
    files = {path: _entry(path, found.made_from)}
    if found.text is not None and may_hold_text(request, hashlib.sha256(found.text).hexdigest()):
        text_path = work.scratch / calibration_name(request)
        write_file(text_path, found.text)
        files[text_path] = _entry(text_path, None)
    stored = StoredMatrix(matrix, files[path].sha256, found.former_sha256 or files[path].sha256)

    if not any(_must_be_rounded(work, model, stored, artifact) for artifact in users):
        return Statistics(stored, None, files)
    kept = [artifact.label for artifact in users if artifact.kept_matrix and artifact.rounding != "ggml"]
    if kept:
        raise _needs_text(f"Tensors of {', '.join(kept)} must be rounded again")
    return Statistics(stored, calibration.compensation, files)


def _from_earlier_release(work: Work, users: Sequence[Artifact], calibration: Calibration) -> _Found | None:
    """A release's matrix that is still right, with its text if that stands beside it."""
    table = calibration.table
    user = next((artifact for artifact in users if artifact.kept_matrix), users[0])
    is_computed_here = not table.file and not user.kept_matrix
    # The destination's comes first, since the quants that stay there were made with it.
    for release in reversed(work.releases):
        matrix, text = _matrix_and_text(release)
        if not matrix or (table.publish_text and is_computed_here and not text):
            continue
        has_same_inputs = any(has_same_matrix(entry, work.request, user) for entry in release.manifest.files)
        if has_same_inputs or (is_computed_here and matrix.made_from == calibration.made_from):
            events.note("The importance matrix is current, and is reused.")
            return _Found(
                read_imatrix(release.files.fetch(matrix.name)),
                matrix.made_from,
                text=release.files.read(text.name) if text else None,
                former_sha256=matrix.sha256,
            )
    return None


def _matrix_and_text(release: Release) -> tuple[FileEntry | None, FileEntry | None]:
    matrix = text = None
    for entry in release.manifest.with_role("imatrix"):
        if release.damage([entry]):
            continue
        if entry.name.endswith(".gguf"):
            matrix = entry
        else:
            text = entry
    return matrix, text


def _from_this_command(users: Sequence[Artifact], calibration: Calibration, expected: Headers) -> _Found:
    request = calibration.work.request
    kept = [artifact.label for artifact in users if artifact.kept_matrix]
    if kept:
        raise _needs_text(f"The importance matrix of {', '.join(kept)} is missing or damaged")
    if request.recipe.imatrix.file:
        matrix = with_shared_entries(calibration.mapped, read_imatrix(request.recipe.imatrix.file))
        weighed = set()
        for artifact in users:
            infos = tensors_of(expected[artifact])
            weighed |= {info.name for info in infos if info.type not in UNWEIGHED_TYPES}
        require_coverage(calibration.mapped, matrix, weighed)
        return _Found(matrix)
    infos = []
    for artifact in users:
        if artifact.rounding == "compensated" and artifact.mix and not artifact.mix.size:
            infos += tensors_of(expected[artifact])
    compensated = compensated_tensors(calibration.mapped, None, infos)
    needs_pass = any(artifact.rounding != "ggml" for artifact in users)
    matrix = calibration.compute_matrix(compensated if needs_pass else None)
    return _Found(matrix, calibration.made_from, calibration.text.encode(errors="replace"))


def _must_be_rounded(work: Work, model: Model, stored: StoredMatrix, artifact: Artifact) -> bool:
    """Whether this quant has compensated tensors that no earlier release can give."""
    assert model.mapped and artifact.mix
    if artifact.rounding == "ggml":
        return False
    fitted = {}
    if artifact.mix.size:
        types = kept_types(work, model, stored, artifact)
        if not types:
            return True  # The search rounds each mix that it tries.
        fitted[artifact.label] = types
    files = quant_headers(work.request, model, [artifact], stored.matrix, fitted)[artifact]
    earlier = find_earlier(work.releases, work.request, artifact, stored)
    return bool(compensated_tensors(model.mapped, stored.matrix, new_tensors(files, earlier, model.mapped)))


def _dataset_name(request: Request, artifact: Artifact, matrix: ImportanceMatrix) -> str:
    """What the matrix and the headers call the calibration text."""
    table = request.recipe.imatrix
    if not has_users_text(request, artifact):
        return SAMPLED_DATASET
    if not table.publish_text:
        return UNNAMED_DATASET
    if table.calibration and not artifact.kept_matrix:
        return table.calibration.name
    return matrix.dataset


def _needs_text(cause: str) -> UsageError:
    return UsageError(
        f"{cause}, and this command lacks the calibration that it was made with.",
        "Give that calibration and rounding again, or pass --remake to do without.",
    )


def _entry(path: Path, made_from: str | None) -> FileEntry:
    return IMATRIX.entry(path.name, path.stat().st_size, hash_file(path), made_from)

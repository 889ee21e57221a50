"""Stage: read the importance matrix, take it from an earlier release, or compute it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...convert.quantize.calibrate import compute_imatrix
from ...core import events
from ...core.digests import digest_of, hash_file
from ...core.documents import read_user_text
from ...formats.imatrix import ImportanceMatrix, read_imatrix, write_imatrix
from ...formats.manifest import FileEntry
from ...formats.mapped import MappedModel
from ...formats.vocab import vocabulary_keys
from ..release.artifact import IMATRIX
from ..release.inputs import STAGES, recipe_inputs
from ..release.reuse import derivations
from ..release.stored import Release
from .find_work import Work
from .plan import Plan


@dataclass(frozen=True)
class StoredMatrix:
    matrix: ImportanceMatrix
    sha256: str
    files: Mapping[Path, FileEntry]


def calibrate(plan: Plan, work: Work, model: MappedModel | None) -> StoredMatrix | None:
    if not model or not plan.uses_imatrix:
        return None
    source, subject = plan.source, plan.subject
    source.fetch_weights(model)
    table, basis = source.recipe.imatrix, None
    if table.calibration:
        text = read_user_text(table.calibration)
        # The text's ids stand for the tokenizer, so that a new template or stop id does not redo the matrix.
        basis = digest_of(
            source.weights_digest,
            {key: value.data for key, value in model.metadata.items()},
            derivations(model),
            subject.encode(text),
            [table.chunk_tokens, table.chunks, STAGES["tensors"], STAGES["imatrix"]],
            *recipe_inputs(source.recipe, "imatrix").items(),
        )
        matrix = _earlier(work.releases, basis) or compute_imatrix(
            model,
            vocabulary_keys(subject.metadata),
            text,
            table,
            scratch=work.scratch,
            threads=subject.threads,
        )
    else:
        assert table.file
        matrix = read_imatrix(table.file)
    path = work.scratch / plan.imatrix_name
    write_imatrix(path, matrix)
    entry = IMATRIX.entry(path.name, path.stat().st_size, hash_file(path), basis=basis)
    return StoredMatrix(matrix, entry.sha256, {path: entry})


def _earlier(releases: Sequence[Release], basis: str) -> ImportanceMatrix | None:
    for release in releases:
        for entry in release.manifest.with_role("imatrix"):
            if entry.basis == basis and not release.damage([entry]):
                events.note("The importance matrix is current, and is reused.")
                return read_imatrix(release.files.fetch(entry.name))
    return None

"""The importance matrix of a build: read, taken from an earlier release, or computed."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..convert.quantize.calibrate import compute_imatrix
from ..core import events
from ..core.digests import digest_of, hash_file
from ..core.documents import read_user_text
from ..formats.imatrix import ImportanceMatrix, read_imatrix, write_imatrix
from ..formats.manifest import FileEntry
from ..formats.mapped import MappedModel
from .blueprint import Blueprint
from .inputs import STAGES, Inputs
from .release import Release
from .reuse import derivations


@dataclass(frozen=True)
class StoredMatrix:
    matrix: ImportanceMatrix
    path: Path
    entry: FileEntry


def obtain_matrix(
    blueprint: Blueprint, model: MappedModel, inputs: Inputs, releases: Sequence[Release], scratch: Path
) -> StoredMatrix:
    table, basis = blueprint.job.recipe.imatrix, None
    if table.calibration:
        text = read_user_text(table.calibration)
        # The text's ids stand for the tokenizer, so that a new template or stop id does not redo the matrix.
        basis = digest_of(
            inputs.weights,
            {key: value.data for key, value in model.metadata.items()},
            derivations(model),
            blueprint.gate.encode(text),
            [table.chunk_tokens, table.chunks, STAGES["tensors"], STAGES["imatrix"]],
        )
        matrix = _earlier(releases, basis) or compute_imatrix(
            model, blueprint.vocab, text, table, scratch=scratch, threads=blueprint.job.threads
        )
    else:
        assert table.file
        matrix = read_imatrix(table.file)
    path = scratch / blueprint.imatrix_name
    write_imatrix(path, matrix)
    entry = FileEntry(
        name=path.name, role="imatrix", size=path.stat().st_size, sha256=hash_file(path), basis=basis
    )
    return StoredMatrix(matrix, path, entry)


def _earlier(releases: Sequence[Release], basis: str) -> ImportanceMatrix | None:
    for release in releases:
        for entry in release.manifest.with_role("imatrix"):
            if entry.basis == basis and not release.damage([entry]):
                events.note("The importance matrix is current, and is reused.")
                return read_imatrix(release.files.fetch(entry.name))
    return None

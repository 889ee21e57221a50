"""Tensor bytes that an earlier release already holds.

A tensor's bytes follow from three things: what its quant is made from (the weights, the importance matrix and
the rounding), its type, and its derivation, which says how it is mapped from the source's tensors. Where all
three agree with an earlier file's, the bytes are copied. That is why a new header costs no quantizing.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from ...convert.quantize.write import RangeReader
from ...core.digests import digest_of
from ...core.source import SourceFiles
from ...formats.header import Header, TensorInfo
from ...formats.header_reader import parse_header
from ...formats.imatrix import ImportanceMatrix
from ...formats.manifest import FileEntry, Hashes
from ...formats.mapped import MappedModel
from ..request import Request
from .artifact import Artifact
from .inputs import STAGES, matrix_inputs
from .provenance import COMMIT_KEY
from .stored import Release

DERIVATION_DIGITS = 16


@dataclass(frozen=True)
class StoredMatrix:
    """An importance matrix, with the hash of its file.

    A matrix that was reused had `former_sha256`, which differs if it gave its text another name.
    """

    matrix: ImportanceMatrix
    sha256: str
    former_sha256: str


@dataclass(frozen=True)
class EarlierQuant:
    """One quant of an earlier release, made from the same weights and matrix, and still whole."""

    release: Release
    entries: tuple[FileEntry, ...]
    headers: Mapping[str, Header]

    def readers(self, planned: Mapping[str, Header], current: Hashes) -> dict[str, RangeReader]:
        """By name, those of the `planned` tensors that it holds, and that would be derived as they were."""
        held = {}
        for name, header in self.headers.items():
            for info in header.tensors:
                start = header.data_start + info.offset
                held[replace(info, offset=0)] = partial(_read, self.release.files, name, start)
        readers: dict[str, RangeReader] = {}
        for info in tensors_of(planned):
            reader = held.get(replace(info, offset=0))
            if reader and self.release.manifest.derivations.get(info.name) == current.get(info.name):
                readers[info.name] = reader
        if self.entries[0].rounding == "best" and len(readers) < len(tensors_of(planned)):
            return {}  # Each of its tensors makes up for the errors of those before it.
        return readers

    def equals(self, planned: Mapping[str, Header], current: Hashes) -> bool:
        """Whether writing `planned` would change nothing but the commit that the header names."""
        if self.release.manifest.derivations != current or self.headers.keys() != planned.keys():
            return False
        return all(_without_commit(self.headers[name]) == _without_commit(planned[name]) for name in planned)


def derivations(model: MappedModel | None) -> Hashes:
    tensors = model.tensors if model else ()
    return {tensor.name: digest_of(tensor.derivation)[:DERIVATION_DIGITS] for tensor in tensors}


def tensors_of(files: Mapping[str, Header]) -> list[TensorInfo]:
    tensors: list[TensorInfo] = []
    for header in files.values():
        tensors += header.tensors
    return tensors


def made_from(request: Request, artifact: Artifact, matrix_sha256: str | None) -> str:
    """A hash of what a quant's tensors are made from, apart from their types and derivations."""
    parts: list[object] = [request.checkpoint.weights_digest, STAGES["tensors"]]
    parts.append(matrix_sha256 if artifact.uses_imatrix else None)
    rounding = matrix_inputs(request, artifact).get("recipe.rounding")
    if rounding:
        parts.append(["recipe.rounding", rounding])
    return digest_of(*parts)


def is_made_alike(
    entry: FileEntry, request: Request, artifact: Artifact, matrix: StoredMatrix | None
) -> bool:
    """Whether this earlier file was made from the weights, matrix and rounding that the artifact gets."""
    if not matrix:
        return entry.made_from == made_from(request, artifact, None)
    hashes = (matrix.sha256, matrix.former_sha256)
    return any(entry.made_from == made_from(request, artifact, sha256) for sha256 in hashes)


def find_earlier(
    releases: Sequence[Release], request: Request, artifact: Artifact, matrix: StoredMatrix | None
) -> EarlierQuant | None:
    for release in releases:
        entries = release.manifest.of_quant(artifact.label)
        if not entries or not is_made_alike(entries[0], request, artifact, matrix):
            continue
        if release.damage(entries):
            continue
        headers = {}
        for entry in entries:
            headers[entry.name] = parse_header(partial(release.files.read, entry.name), entry.name)
        return EarlierQuant(release, entries, headers)
    return None


def new_tensors(
    files: Mapping[str, Header], earlier: EarlierQuant | None, model: MappedModel
) -> list[TensorInfo]:
    """Those that must be quantized, since they cannot be copied."""
    copied = earlier.readers(files, derivations(model)) if earlier else {}
    return [info for info in tensors_of(files) if info.name not in copied]


def _read(files: SourceFiles, name: str, start: int, offset: int, length: int) -> bytes:
    return files.read(name, start + offset, length)


def _without_commit(header: Header) -> Header:
    metadata = dict(header.metadata)
    metadata.pop(COMMIT_KEY, None)
    return replace(header, metadata=metadata)

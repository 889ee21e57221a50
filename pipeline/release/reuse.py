"""Tensor bytes that an earlier release already holds."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from ...convert.quantize.write import RangeReader
from ...core.digests import digest_of
from ...core.source import SourceFiles
from ...formats.header import Header, TensorInfo
from ...formats.header_reader import parse_header
from ...formats.manifest import FileEntry, Hashes
from ...formats.mapped import MappedModel
from ..source import Source
from .artifact import Artifact
from .inputs import STAGES, matrix_inputs
from .provenance import COMMIT_KEY
from .stored import Release

DERIVATION_DIGITS = 16


def derivations(model: MappedModel | None) -> Hashes:
    tensors = model.tensors if model else ()
    return {tensor.name: digest_of(tensor.derivation)[:DERIVATION_DIGITS] for tensor in tensors}


@dataclass(frozen=True)
class EarlierQuant:
    """One quant of an earlier release, made from the same weights and matrix, and still whole."""

    release: Release
    entries: tuple[FileEntry, ...]
    headers: Mapping[str, Header]

    def tensors(self, current: Hashes) -> dict[TensorInfo, RangeReader]:
        """Those that would be derived in the same way now, keyed without their place in the file."""
        return {
            replace(info, offset=0): partial(_read, self.release.files, name, header.data_start + info.offset)
            for name, header in self.headers.items()
            for info in header.tensors
            if self.release.manifest.derivations.get(info.name) == current.get(info.name)
        }

    def equals(self, planned: Mapping[str, Header], current: Hashes) -> bool:
        """Whether writing `planned` would change nothing but the commit that the header names."""
        return (
            self.release.manifest.derivations == current
            and self.headers.keys() == planned.keys()
            and all(_without_commit(self.headers[name]) == _without_commit(planned[name]) for name in planned)
        )


def quant_basis(source: Source, artifact: Artifact, matrix_sha256: str | None) -> str:
    """A hash of what a quant's tensors are made from, apart from their types and derivations."""
    rounding = [item for item in matrix_inputs(source, artifact).items() if item[0] == "recipe.rounding"]
    matrix = matrix_sha256 if artifact.uses_imatrix else None
    return digest_of(source.weights_digest, STAGES["tensors"], matrix, *rounding)


def find_earlier(releases: Sequence[Release], quant: str, bases: Collection[str]) -> EarlierQuant | None:
    for release in releases:
        entries = release.manifest.of_quant(quant)
        if entries and entries[0].basis in bases and not release.damage(entries):
            headers = {e.name: parse_header(partial(release.files.read, e.name), e.name) for e in entries}
            return EarlierQuant(release, entries, headers)
    return None


def _read(files: SourceFiles, name: str, start: int, offset: int, length: int) -> bytes:
    return files.read(name, start + offset, length)


def _without_commit(header: Header) -> Header:
    return replace(header, metadata={k: v for k, v in header.metadata.items() if k != COMMIT_KEY})

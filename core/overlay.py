"""A source that is put together from the files of others."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from .errors import SourceError
from .source import SourceFiles, require_file

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")

Place = tuple[SourceFiles, str]


@dataclass(frozen=True)
class OverlaidFiles:
    """`places` has, for each name, the source that holds the file and its name there."""

    label: str
    places: Mapping[str, Place]

    @cached_property
    def sizes(self) -> Mapping[str, int]:
        return {name: files.sizes[there] for name, (files, there) in sorted(self.places.items())}

    def read(self, name: str, offset: int = 0, length: int | None = None) -> bytes:
        files, there = self._place(name)
        return files.read(there, offset, length)

    def fetch(self, name: str) -> Path:
        files, there = self._place(name)
        return files.fetch(there)

    def digest(self, name: str) -> str:
        files, there = self._place(name)
        return files.digest(there)

    def _place(self, name: str) -> Place:
        require_file(self, name)
        return self.places[name]


@dataclass(frozen=True)
class AdaptedFiles(OverlaidFiles):
    """The base's config and weights, with the fine-tune's tokenizer. The adapter itself is in `adapter`."""

    adapter: SourceFiles
    base: SourceFiles

    @property
    def adapter_weights(self) -> str:
        return next(name for name in ADAPTER_WEIGHTS if name in self.adapter.sizes)


def places_in(files: SourceFiles, folder: str = "") -> dict[str, Place]:
    """`folder` ends with a slash."""
    return {name.removeprefix(folder): (files, name) for name in files.sizes if name.startswith(folder)}


def origin_of(files: SourceFiles, name: str) -> Place:
    if isinstance(files, OverlaidFiles):
        return origin_of(*files.places[name])
    return (files, name)


@dataclass(frozen=True)
class MadeFiles:
    """Small files that exist only in memory."""

    label: str
    contents: Mapping[str, bytes]

    @property
    def sizes(self) -> Mapping[str, int]:
        return {name: len(data) for name, data in self.contents.items()}

    def read(self, name: str, offset: int = 0, length: int | None = None) -> bytes:
        return self.contents[name][offset:][:length]

    def fetch(self, name: str) -> Path:
        raise SourceError(f"{self.label} has no file {name}.", "Name its checkpoint with --checkpoint.")

    def digest(self, name: str) -> str:
        return hashlib.sha256(self.contents[name]).hexdigest()

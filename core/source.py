"""How every stage sees a source: a list of files, and ranges of their bytes."""

import os
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Protocol

from .digests import file_digest
from .errors import SourceError

# Sources keep what matters at the top or one folder down (1_Pooling/, additional_chat_templates/).
FOLDER_DEPTH = 1


class SourceFiles(Protocol):
    """Names are relative and use `/`. A name that is not in `sizes` is a `SourceError`.

    Implementations can be pickled, and read from several threads.
    """

    @property
    def label(self) -> str:
        """The Hub id, or the folder's own name. Never a local path."""

    @property
    def sizes(self) -> Mapping[str, int]: ...

    def read(self, name: str, offset: int = 0, length: int | None = None) -> bytes:
        """A range of a file, shorter only at its end. With `length`, the rest is not downloaded."""

    def fetch(self, name: str) -> Path:
        """A local path of the whole file, which is downloaded if need be."""

    def digest(self, name: str) -> str:
        """The file's SHA-256. Weights are not downloaded for it."""


def require_file(files: SourceFiles, name: str) -> None:
    if name not in files.sizes:
        raise SourceError(f"{files.label} has no file {name}.", "Get a complete copy of the checkpoint.")


def read_range(path: Path, offset: int = 0, length: int | None = None) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(-1 if length is None else min(length, os.fstat(file.fileno()).st_size))


class FolderFiles:
    """A source in a local folder. Links to files are followed, as the Hub's cache consists of them."""

    def __init__(self, folder: Path, depth: int = FOLDER_DEPTH) -> None:
        self.folder = folder.resolve()
        self.depth = depth

    @property
    def label(self) -> str:
        return self.folder.name

    @cached_property
    def sizes(self) -> Mapping[str, int]:
        sizes = {}
        for parent, folders, names in os.walk(self.folder):
            place = Path(parent).relative_to(self.folder)
            folders[:] = [f for f in folders if len(place.parts) < self.depth and not f.startswith(".")]
            for path in (Path(parent, name) for name in names):
                if path.is_file():
                    sizes[(place / path.name).as_posix()] = path.stat().st_size
        return dict(sorted(sizes.items()))

    def read(self, name: str, offset: int = 0, length: int | None = None) -> bytes:
        return read_range(self.fetch(name), offset, length)

    def fetch(self, name: str) -> Path:
        require_file(self, name)
        return self.folder / name

    def digest(self, name: str) -> str:
        return file_digest(self.fetch(name))

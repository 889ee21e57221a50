"""A folder that receives releases: locked while in use, and changed by renames with the manifest last."""

import json
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import lock_descriptor

from ..core import events
from ..core.digests import hash_file, remember_digests
from ..core.errors import UsageError, failed_access
from ..core.files import write_atomically, write_file, writing
from ..core.source import FolderFiles
from ..formats.manifest import MANIFEST
from .destination import changed_after_gate

WORK = ".ggufpress"
SEARCH_DEPTH = 3


class FolderDestination:
    repo = None
    visibility = None

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.address = str(folder)
        self.files = FolderFiles(folder, SEARCH_DEPTH)
        self.scratch = folder / WORK / "scratch"
        self._staged = folder / WORK / "staged"
        self._journal = folder / WORK / "swap.json"
        self._digests: dict[str, str] = {}

    def prove_access(self) -> None:
        self._staged.mkdir(parents=True, exist_ok=True)
        self.scratch.mkdir(exist_ok=True)

    def send_ahead(self, name: str, path: Path) -> None:
        """A copy is quick already."""

    def stage(self, name: str, path: Path, sha256: str, *, move: bool = False) -> None:
        if path.resolve() == (self.folder / name).resolve():
            return
        staged = self._place(name)
        if move:
            with writing(staged):
                shutil.move(path, staged)
        else:
            # A copy, not a link: an edit in the build folder must not reach what is published.
            with writing(staged), events.step(f"Copying {name}"):
                shutil.copyfile(path, staged)
                if hash_file(staged) != sha256:
                    raise changed_after_gate(path)
        self._digests[name] = sha256

    def outlasts_run(self, name: str) -> bool:
        return False

    def stage_again(self, name: str, size: int, sha256: str) -> None:
        raise AssertionError("a folder keeps nothing that was only staged")

    def stage_bytes(self, name: str, data: bytes) -> None:
        write_file(self._place(name), data)

    def commit(self, message: str, delete: Collection[str] = ()) -> str:
        for path in self._staged_paths():
            with path.open("rb") as file:
                os.fsync(file.fileno())
        # From here on the new release is decided: whoever opens the folder next finishes the swap.
        write_atomically(self._journal, json.dumps(sorted(delete)).encode())
        self.settle()
        remember_digests({self.folder / name: digest for name, digest in self._digests.items()})
        return self.address

    def settle(self) -> None:
        """Finish a swap that was decided, then drop whatever else a run left."""
        if self._journal.exists():
            for name in json.loads(self._journal.read_text()):
                if name in self.files.sizes:
                    (self.folder / name).unlink(missing_ok=True)
            for path in sorted(self._staged_paths(), key=lambda path: path.name == MANIFEST):
                path.replace(self.folder / path.relative_to(self._staged))
            self._journal.unlink()
            self.files = FolderFiles(self.folder, SEARCH_DEPTH)
        shutil.rmtree(self.folder / WORK, ignore_errors=True)

    def _place(self, name: str) -> Path:
        path = self._staged / name
        path.parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        return path

    def _staged_paths(self) -> list[Path]:
        return sorted(path for path in self._staged.rglob("*") if path.is_file())


@contextmanager
def open_folder(folder: Path, option: str = "--out") -> Iterator[FolderDestination]:
    """Wait for any other run on this folder. A folder made here is removed again if it stays empty."""
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder} is a file.", "Name a folder.")
    is_new = not folder.exists()
    lock = _lock(folder)
    destination = FolderDestination(folder)
    try:
        destination.settle()
        yield destination
    except OSError as error:
        if error.filename and Path(error.filename).absolute().is_relative_to(folder.absolute()):
            raise failed_access(error, option) from error
        raise
    finally:
        try:
            destination.settle()
            if is_new:
                with suppress(OSError):
                    folder.rmdir()
        finally:
            os.close(lock)


def _lock(folder: Path) -> int:
    # The lock is on the folder itself, so it leaves no file behind and dies with its process.
    while True:
        folder.mkdir(parents=True, exist_ok=True)
        lock = os.open(folder, os.O_RDONLY)
        if not lock_descriptor(lock, blocking=False):
            events.note(f"Waiting for another run that is using {folder}.")
            lock_descriptor(lock)
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(lock), folder.stat()):
                return lock
        os.close(lock)  # The other run removed the folder.

"""Downloads that do not all fit on the disk: the file that was read longest ago makes room for the next."""

import shutil
import tempfile
import threading
from collections.abc import Callable, Mapping
from pathlib import Path

from ..core.source import read_range


class RollingCopies:
    """Keeps at most `room` bytes in `folder`.

    `download` puts a file into an empty folder, and gives its path.
    """

    def __init__(
        self, folder: Path, room: int, sizes: Mapping[str, int], download: Callable[[str, Path], Path]
    ) -> None:
        self._folder, self._room, self._sizes, self._download = folder, room, sizes, download
        self._lock = threading.Lock()
        # Each file's folder and path, in the order of their last use.
        self._held: dict[str, tuple[Path, Path]] = {}

    def read(self, name: str, offset: int, length: int) -> bytes:
        with self._lock:
            self._held[name] = self._held.pop(name) if name in self._held else self._fetch(name)
            return read_range(self._held[name][1], offset, length)

    def _fetch(self, name: str) -> tuple[Path, Path]:
        while self._held and sum(self._sizes[each] for each in (*self._held, name)) > self._room:
            oldest, _ = self._held.pop(next(iter(self._held)))
            shutil.rmtree(oldest)
        own = Path(tempfile.mkdtemp(dir=self._folder))
        return own, self._download(name, own)

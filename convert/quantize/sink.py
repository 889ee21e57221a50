"""A file that several threads fill in any order, and that is written and hashed in order."""

import hashlib
import threading
from pathlib import Path

from ...core.errors import AccessError
from ...core.files import writing
from ...formats.header import Header, encode_header

Piece = bytes | memoryview


class Sink:
    """The thread that brings the next piece writes it, with all that waited for it. No thread waits."""

    def __init__(self, path: Path, header: Header, *, hashed: bool = True) -> None:
        self.path = path
        self.header = header
        self._hash = hashlib.sha256() if hashed else None
        self._lock = threading.Lock()
        self._waiting: dict[int, Piece] = {}
        self._position = 0
        self._write(encode_header(header), "wb")

    def put(self, offset: int, piece: Piece) -> None:
        """`offset` counts from the header's end."""
        if not piece:
            return
        with self._lock:
            self._waiting[offset] = piece
            ready = self._waiting.pop(offset) if offset == self._position else None
        while ready is not None:
            self._write(ready, "ab")
            with self._lock:
                self._position += len(ready)
                ready = self._waiting.pop(self._position, None)

    def finish(self) -> str:
        """The SHA-256 of the complete file, or nothing if it is not hashed."""
        if self._waiting or self._position != self.header.data_size:
            raise ValueError(f"the tensors of {self.path.name} leave a gap at byte {self._position}")
        return self._hash.hexdigest() if self._hash else ""

    def _write(self, piece: Piece, mode: str) -> None:
        # Opened anew each time, since a large model has more shards than a process has descriptors.
        try:
            with writing(self.path), self.path.open(mode) as file:
                file.write(piece)
        except OSError as error:
            raise AccessError(
                f"{self.path} cannot be written: {error.strerror}.",
                "Free some space or fix the folder's permissions, or choose another folder with --out.",
            ) from None
        if self._hash:
            self._hash.update(piece)

"""SHA-256 of files and of plain values."""

import hashlib
import json
import os
import time
from collections.abc import Mapping
from pathlib import Path

from .cache import remember, remembered

# File times advance in ticks, so a file this young could change again under the same times.
SETTLED_NS = 50_000_000
REMEMBER_FROM_BYTES = 1 << 24


def digest_of(*values: object) -> str:
    """A hash of JSON-like values that does not depend on the order of keys."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def hash_file(path: Path) -> str:
    """Read the whole file, whatever is remembered about it."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def file_digest(path: Path) -> str:
    """The file's hash; for a large file, remembered until its size, inode or times change."""
    status = path.stat()
    if status.st_size < REMEMBER_FROM_BYTES:
        return hash_file(path)
    is_settled = time.time_ns() - status.st_ctime_ns > SETTLED_NS
    return str(remembered(_identity(path, status), lambda: hash_file(path), keep_if=lambda _: is_settled))


def remember_digests(digests: Mapping[Path, str]) -> None:
    """Spare the next run from reading files whose hashes were taken as they were written."""
    large = {}
    for path in digests:
        status = path.stat()
        if status.st_size >= REMEMBER_FROM_BYTES:
            large[path] = status
    if large:
        time.sleep(SETTLED_NS / 1e9)
    for path, status in large.items():
        remember(_identity(path, status), digests[path])


def _identity(path: Path, status: os.stat_result) -> list[str]:
    return ["file hash", str(path.resolve()), file_stamp(status)]


def file_stamp(status: os.stat_result) -> str:
    # Unlike the modification time, the change time cannot be set back.
    return f"{status.st_dev}:{status.st_ino}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"

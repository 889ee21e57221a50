"""SHA-256 of files and of plain values."""

import hashlib
import json
import os
import time
from collections.abc import Mapping
from pathlib import Path

from .cache import read_cached, write_cached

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
    remembered = read_cached("digests", _cache_key(path))
    if remembered and remembered["stamp"] == file_stamp(status):
        return str(remembered["sha256"])
    settled = time.time_ns() - status.st_ctime_ns > SETTLED_NS
    digest = hash_file(path)
    if settled:
        _remember(path, status, digest)
    return digest


def remember_digests(digests: Mapping[Path, str]) -> None:
    """Spare the next run from reading files whose hashes were taken as they were written."""
    statuses = {path: path.stat() for path in digests}
    time.sleep(SETTLED_NS / 1e9)
    for path, digest in digests.items():
        _remember(path, statuses[path], digest)


def _remember(path: Path, status: os.stat_result, digest: str) -> None:
    if status.st_size >= REMEMBER_FROM_BYTES:
        write_cached("digests", _cache_key(path), {"stamp": file_stamp(status), "sha256": digest})


def _cache_key(path: Path) -> str:
    return digest_of(str(path.resolve()))


def file_stamp(status: os.stat_result) -> str:
    # Unlike the modification time, the change time cannot be set back.
    return f"{status.st_dev}:{status.st_ino}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"

"""Files that appear whole or not at all, and scratch folders that do not outlive their run."""

import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from .errors import NO_ROOM, SCRATCH_PREFIX


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """The system names no file when a write fails, and for a copy it names the one that was read."""
    try:
        yield
    except OSError as error:
        if error.errno and (error.errno in NO_ROOM or not error.filename):
            error.filename = str(path)
        raise


def write_file(path: Path, data: bytes) -> int:
    with writing(path):
        return path.write_bytes(data)


def write_atomically(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        write_file(partial, data)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def nearest_existing(path: Path) -> Path:
    return next(each for each in (path.absolute(), *path.absolute().parents) if each.exists())


def free_disk(path: Path) -> int:
    """The bytes that are free where `path` is, or would be."""
    return shutil.disk_usage(nearest_existing(path)).free


@contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """A new folder, removed at the end. Those that killed runs left in `parent` are removed first."""
    parent = parent or Path(tempfile.gettempdir())
    parent.mkdir(parents=True, exist_ok=True)
    for old in parent.glob(f"{SCRATCH_PREFIX}*"):
        owner = old.name.removeprefix(SCRATCH_PREFIX).partition("-")[0]
        if owner.isdecimal() and not psutil.pid_exists(int(owner)):
            shutil.rmtree(old, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=f"{SCRATCH_PREFIX}{os.getpid()}-", dir=parent) as folder:
        yield Path(folder)

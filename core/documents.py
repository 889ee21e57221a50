"""Text and JSON as people save them, within limits that no real model reaches."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from .errors import GgufpressError, SourceError, UsageError
from .source import SourceFiles, require_file

MAX_DOCUMENT_BYTES = 128 << 20
MAX_NESTING = 64
LFS_POINTER = b"version https://git-lfs"


def refuse_lfs_pointer(name: str, start: bytes) -> None:
    if start.startswith(LFS_POINTER):
        raise SourceError(
            f"{name} is a Git LFS pointer, not the file itself.", "Run `git lfs pull` in the checkpoint."
        )


def decode_text(data: bytes, name: str, error: type[GgufpressError] = SourceError) -> str:
    """UTF-8 with or without a byte order mark. Line ends are kept."""
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as fault:
        raise error(f"{name} is not UTF-8 (byte {fault.start}).", "Save it as UTF-8.") from None


def parse_json(text: str, name: str, error: type[GgufpressError] = SourceError) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise error(f"{name} is nested too deeply.", "Restore the file from its origin.") from None
    except ValueError as fault:
        raise error(f"{name} is not valid JSON: {fault}.", "Fix it, or restore it from its origin.") from None


def read_text(files: SourceFiles, name: str) -> str:
    require_file(files, name)
    _check_size(name, files.sizes[name], SourceError)
    data = files.read(name)
    refuse_lfs_pointer(name, data)
    return decode_text(data, name)


def read_json(files: SourceFiles, name: str) -> dict[str, Any]:
    """A source's JSON object; empty if the source has no such file."""
    if name not in files.sizes:
        return {}
    value = parse_json(read_text(files, name), name)
    if not isinstance(value, dict):
        raise SourceError(f"{name} holds no JSON object.", "Restore the file from its origin.")
    level: list[Any] = [value]
    for _ in range(MAX_NESTING):
        children = (each.values() if isinstance(each, dict) else each for each in level)
        level = [child for group in children for child in group if isinstance(child, dict | list)]
    if level:
        raise SourceError(
            f"{name} is nested too deeply: over {MAX_NESTING} levels.", "Restore the file from its origin."
        )
    return value


def read_user_text(path: Path, characters: int | None = None) -> str:
    """A file that the user named, or so many `characters` of it, with its line ends as LF."""
    with open_user_text(path) as file:
        return file.read(characters or -1)


@contextmanager
def open_user_text(path: Path) -> Iterator[TextIO]:
    if not path.is_file():
        raise UsageError(f"{path} is not a file.", "Check the path.")
    _check_size(str(path), path.stat().st_size, UsageError)
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError:
        decode_text(path.read_bytes(), str(path), UsageError)  # It names the place in the whole file.
        raise


def _check_size(name: str, size: int, error: type[GgufpressError]) -> None:
    if size > MAX_DOCUMENT_BYTES:
        raise error(
            f"{name} has {size:,} bytes; the limit for text and JSON is {MAX_DOCUMENT_BYTES:,}.",
            "Check that it is the right file.",
        )

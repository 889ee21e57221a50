"""What a killed run leaves in the build folder for the next one. Scratch files would not outlive it."""

import shutil
from pathlib import Path

from ...formats.report import Check, Record
from ..request import Request


class SentShard(Record):
    """A shard that has reached the destination, and is not committed yet."""

    sha256: str
    read_back: Check
    notes: tuple[str, ...]


def unfinished_folder(request: Request) -> Path:
    return request.out / ".ggufpress-unfinished"


def forget_unfinished(request: Request) -> None:
    shutil.rmtree(unfinished_folder(request), ignore_errors=True)

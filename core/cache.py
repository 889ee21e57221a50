"""The disk cache. One that is missing, damaged or read-only costs time, and nothing more."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import platformdirs

from .files import write_atomically


def cache_folder(kind: str) -> Path:
    return Path(os.environ.get("GGUFPRESS_CACHE") or platformdirs.user_cache_dir("ggufpress"), kind)


def read_cached(kind: str, key: str) -> Any:
    """The JSON value that was stored under this hash, or None."""
    try:
        return json.loads((cache_folder(kind) / f"{key}.json").read_bytes())
    except (OSError, ValueError):
        return None


def write_cached(kind: str, key: str, value: object) -> None:
    with suppress(OSError):
        write_atomically(cache_folder(kind) / f"{key}.json", json.dumps(value).encode())

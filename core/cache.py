"""The disk cache. One that is missing, damaged or read-only costs time, and nothing more.

A remembered value is found by a hash of all that it was computed from, and of the code that computed it. So
an entry is never out of date: when anything changes, it is no longer asked for.
"""

import hashlib
import json
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import platformdirs

from .files import write_atomically

# The folders whose code and texts can change a remembered value.
CODE_FOLDERS = (
    "convert",
    "core",
    "formats",
    "measure",
    "pipeline",
    "reference",
    "runtime",
    "text",
    "validate",
)


def cache_folder(kind: str) -> Path:
    return Path(os.environ.get("GGUFPRESS_CACHE") or platformdirs.user_cache_dir("ggufpress"), kind)


def remembered(
    inputs: object, compute: Callable[[], Any], keep_if: Callable[[Any], bool] = lambda value: True
) -> Any:
    """What `compute` returns, or what it returned for the same `inputs` before.

    Both are plain JSON values. Begin `inputs` with a word that says what is computed.
    """
    path = _entry(inputs)
    with suppress(OSError, ValueError):
        return json.loads(path.read_bytes())
    value = compute()
    if keep_if(value):
        remember(inputs, value)
    return value


def remember(inputs: object, value: object) -> None:
    """For a value that came about as a by-product."""
    with suppress(OSError):
        write_atomically(_entry(inputs), json.dumps(value).encode())


def _entry(inputs: object) -> Path:
    key = json.dumps([_code_digest(), inputs], sort_keys=True)
    return cache_folder("values") / f"{hashlib.sha256(key.encode()).hexdigest()}.json"


@cache
def _code_digest() -> str:
    digest = hashlib.sha256()
    package = Path(__file__).parents[1]
    for folder in CODE_FOLDERS:
        for path in sorted((package / folder).rglob("*")):
            if path.suffix in (".py", ".txt", ".json"):
                digest.update(path.read_bytes())
    return digest.hexdigest()

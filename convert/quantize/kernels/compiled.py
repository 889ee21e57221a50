"""Compiling a kernel when it is first wanted, and keeping the machine code for later runs."""

import atexit
import os
import pickle
import shutil
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any

import numba
from llvmlite import binding

from ....core.digests import digest_of
from ....core.files import scratch_folder, write_atomically
from .lanes import LANES
from .storage import kernel_root, source_digest

COMPILING = threading.Lock()


@cache
def kernel_folder() -> Path:
    processor = numba.config.CPU_NAME or binding.get_host_cpu_name(), numba.config.CPU_FEATURES
    return kernel_root() / digest_of(source_digest(), processor, LANES)[:16]


@cache
def compiled(function: Callable[..., None], signature: Any) -> Any:
    """A C function. Its `ctypes` attribute calls it without the GIL."""
    folder = kernel_folder()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not os.access(folder, os.W_OK):
            folder = _writable_copy(folder)
        return _cached(function, signature, folder)
    except (OSError, EOFError, pickle.UnpicklingError):
        shutil.rmtree(folder, ignore_errors=True)  # A cache that is full or damaged costs time, nothing more.
    return numba.cfunc(signature, error_model="numpy")(function)


@cache
def _writable_copy(folder: Path) -> Path:
    """numba does not even read a cache that it cannot write to, such as one in a container's image."""
    stack = ExitStack()
    atexit.register(stack.close)
    copy = stack.enter_context(scratch_folder())
    for path in filter(Path.is_file, folder.rglob("*")):
        write_atomically(copy / path.relative_to(folder), path.read_bytes())
    return copy


def _cached(function: Callable[..., None], signature: Any, folder: Path) -> Any:
    theirs, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(folder)
    try:
        return numba.cfunc(signature, error_model="numpy", cache=True)(function)
    finally:
        numba.config.CACHE_DIR = theirs

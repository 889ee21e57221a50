"""Compiling a kernel when it is first wanted, and keeping the machine code for later runs."""

import os
import pickle
import shutil
import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba
from llvmlite import binding

from ....core.digests import digest_of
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
        if os.access(folder, os.W_OK):  # Else numba would fall back on a folder where the cache goes stale.
            return _cached(function, signature, folder)
    except (OSError, EOFError, pickle.UnpicklingError):
        shutil.rmtree(folder, ignore_errors=True)  # A cache that is full or damaged costs time, nothing more.
    return numba.cfunc(signature, error_model="numpy")(function)


def _cached(function: Callable[..., None], signature: Any, folder: Path) -> Any:
    theirs, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(folder)
    try:
        return numba.cfunc(signature, error_model="numpy", cache=True)(function)
    finally:
        numba.config.CACHE_DIR = theirs

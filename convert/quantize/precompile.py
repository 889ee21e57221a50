"""Compiling kernels ahead, in a child process, as numba never gives back the memory that it compiles in."""

import gc
import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from ...core.background import in_background
from ...core.child import Child
from ...core.digests import digest_of
from ...core.errors import GgufpressError
from ...core.events import step
from ...formats.quants import UNQUANTIZED
from .kernels.storage import kernel_root, source_digest

# numba makes millions of small objects, and Python would look for cycles among them after every few hundred.
OBJECTS_BETWEEN_COLLECTIONS = 100_000
# A type, and whether it gets importance values.
Wanted = tuple[str, bool]


@contextmanager
def compiling_meanwhile(wanted: Iterable[Wanted]) -> Iterator[None]:
    """Waits for the kernels at the block's end. One that is still missing is compiled when it is needed."""
    missing = sorted(each for each in wanted if each[0] not in UNQUANTIZED and not _mark(each).exists())
    if not missing:
        yield
        return
    stop = threading.Event()
    with Child("The compiler of kernels", env={"OPENBLAS_NUM_THREADS": "1"}) as child:
        done = in_background(lambda: _compile_all(child, missing, stop), threads=2)
        try:
            yield
            with step("Compiling kernels, once"):
                done()
        finally:
            stop.set()


def _compile_all(child: Child, missing: Iterable[Wanted], stop: threading.Event) -> None:
    with suppress(OSError, GgufpressError):
        for each in missing:
            _mark(each).parent.mkdir(parents=True, exist_ok=True)
            if stop.is_set() or not os.access(_mark(each).parent, os.W_OK):
                return
            child.call(_compile, *each)
            _mark(each).touch()


def _mark(wanted: Wanted) -> Path:
    return kernel_root() / "compiled" / digest_of(source_digest(), wanted)[:16]


def _compile(tensor_type: str, weighted: bool) -> None:
    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
    from .kernels import catalogue

    if catalogue.has_kernel(tensor_type, weighted):
        rows = np.ones((1, 256), np.float32)
        catalogue.quantize(tensor_type, rows, rows[0] if weighted else None)

"""Loading libllama through llama-cpp-python, and capturing its log. For use in child processes."""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ..core.child import Child
from .interface import VARIABLE, describe_library

LOG_LEVEL_ERROR = 4

_logs: list[list[str]] = []


def runtime_version() -> str:
    """The runtime that judges, as reports, manifests and cards name it."""
    return _version(os.environ.get(VARIABLE))


@cache
def _version(own_library: str | None) -> str:
    pinned = f"llama-cpp-python {version('llama-cpp-python')}"
    return f"{pinned} with {describe_library(Path(own_library))}" if own_library else pinned


def runtime_child() -> Child:
    """A process for calls into libllama, which aborts on some inputs."""
    runtime_version()  # Refuses a library that the bindings do not fit, before any call reaches it.
    # numpy would start a thread for each core, which takes longer than many a child lives.
    return Child("llama.cpp", env={"OPENBLAS_NUM_THREADS": "1"})


@ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p)  # type: ignore[untyped-decorator]
def _on_log(level: int, data: bytes, _: object) -> None:
    text = data.decode(errors="replace")
    for log in _logs:
        log.append(text)
    if level == LOG_LEVEL_ERROR:
        sys.stderr.write(text)  # The parent quotes this if the process then dies.


@cache
def llama() -> Any:
    """llama-cpp-python's low-level bindings, ready for use."""
    from llama_cpp import llama_cpp

    llama_cpp.llama_log_set(_on_log, ctypes.c_void_p(0))
    llama_cpp.llama_backend_init()
    return llama_cpp


@contextmanager
def captured_log() -> Iterator[list[str]]:
    """The pieces of text that libllama logs inside the block."""
    _logs.append([])
    try:
        yield _logs[-1]
    finally:
        _logs.pop()

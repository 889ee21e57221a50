"""Work that runs beside the caller's, which mostly waits on child processes at the start of a build."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import copy_context
from functools import cache
from typing import TypeVar

T = TypeVar("T")


def in_background(work: Callable[[], T], threads: int) -> Callable[[], T]:
    """Returns a function that waits for the result. With one thread, that function does the work."""
    if threads < 2:
        return cache(work)
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    # Unlike a pool's, a daemon thread does not make an error or Ctrl-C wait for it.
    threading.Thread(target=copy_context().run, args=[run], daemon=True).start()
    return future.result

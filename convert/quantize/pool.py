"""Running a long stream of tasks on threads, in bounded memory."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from threading import Event
from typing import TypeVar

R = TypeVar("R")

TASKS_AHEAD_PER_THREAD = 4


def run_in_order(tasks: Iterable[Callable[[], R]], threads: int, is_over: Event | None = None) -> Iterator[R]:
    """The tasks' results, in order. No task starts long before an earlier one has ended.

    After an error or Ctrl-C this waits for the running tasks. Long ones should end once `is_over` is set.
    """
    if threads == 1:
        yield from (task() for task in tasks)
        return
    pool = ThreadPoolExecutor(threads)
    running: deque[Future[R]] = deque()
    try:
        for task in tasks:
            running.append(pool.submit(copy_context().run, task))
            if len(running) > TASKS_AHEAD_PER_THREAD * threads:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        if is_over:
            is_over.set()
        pool.shutdown(cancel_futures=True)

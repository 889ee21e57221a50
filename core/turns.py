"""Several inputs go through a model side by side, so that each weight is read once for all of them.

Each input has a thread, and only one thread runs at a time. It runs until it needs a weight that is not in
memory. When all threads wait, the earliest of the wanted weights is read, in place of the one before it.
"""

import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

T = TypeVar("T")

WHOLE = -1


@dataclass
class _Job:
    resume: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(0))
    # The rank of the latest whole weight that it asked for. That tells how far it has come.
    progress: int = 0
    wanted: tuple[Hashable, int] | None = None
    read: Callable[[], object] = lambda: None
    failure: Exception | None = None


class _Turns:
    def __init__(self) -> None:
        self._paused = threading.Semaphore(0)
        self._ranks: dict[Hashable, int] = {}
        self._held: dict[tuple[Hashable, int], object] = {}

    def run(self, functions: Sequence[Callable[[], object]]) -> None:
        ready = jobs = [_Job() for _ in functions]
        for job, function in zip(jobs, functions, strict=True):
            threading.Thread(target=self._work, args=(job, function), daemon=True).start()
        while True:
            for job in ready:
                job.resume.release()
                self._paused.acquire()
                if job.failure:
                    raise job.failure
            self._held.clear()
            waiting = [job for job in jobs if job.wanted]
            if not waiting:
                return
            first = min(waiting, key=self._place)
            assert first.wanted
            self._held[first.wanted] = first.read()
            ready = [job for job in waiting if job.wanted == first.wanted]

    def share(self, job: _Job, name: Hashable, expert: int, read: Callable[[], object]) -> object:
        rank = self._ranks.setdefault(name, len(self._ranks))
        if expert == WHOLE:
            job.progress = rank
        if (name, expert) not in self._held:
            job.wanted, job.read = (name, expert), read
            self._paused.release()
            job.resume.acquire()
            job.wanted = None
        return self._held[name, expert]

    def _place(self, job: _Job) -> tuple[int, int, int]:
        assert job.wanted
        name, expert = job.wanted
        return job.progress, expert, self._ranks[name]

    def _work(self, job: _Job, function: Callable[[], object]) -> None:
        _own.turns, _own.job = self, job
        job.resume.acquire()
        try:
            function()
        except Exception as error:
            job.failure = error
        self._paused.release()


_own: Any = threading.local()


def run_in_turns(functions: Sequence[Callable[[], object]]) -> None:
    """The first failure is raised here, and the other functions are then never resumed."""
    _Turns().run(functions)


def shared(name: Hashable, read: Callable[[], T], expert: int = WHOLE) -> T:
    """The weight of this name, or one expert's part of it. Outside of `run_in_turns`, it is simply read."""
    if not hasattr(_own, "turns"):
        return read()
    return cast(T, _own.turns.share(_own.job, name, expert, read))

"""Progress on stderr: bars on a terminal, plain lines anywhere else."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

import click

from ..core.events import Event, listening
from ..core.visible import visible

QUIET_SECONDS = 15
# The notes and warnings that this command has printed. A report does not repeat them.
said: set[str] = set()


@contextmanager
def progress_shown() -> Iterator[None]:
    said.clear()
    if not sys.stderr.isatty():
        with _Lines() as lines, listening(lines):
            yield
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn, TimeElapsedColumn

    title = TextColumn("{task.description}", markup=False)
    columns = (title, BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
    bars = Progress(*columns, console=Console(stderr=True), transient=True)
    tasks: dict[str, list[TaskID]] = {}

    def listen(event: Event) -> None:
        if event.kind == "start":
            task = bars.add_task(visible(event.text), total=event.amount or None)
            tasks.setdefault(event.text, []).append(task)
        elif event.kind == "advance":
            bars.advance(tasks[event.text][-1], event.amount)
        elif event.kind == "end":
            bars.remove_task(tasks[event.text].pop())
        else:
            sentence = _sentence(event)
            style = "yellow" if event.kind == "warning" else None
            if sentence:
                bars.console.print(sentence, style=style, markup=False, highlight=False, emoji=False)

    with bars, listening(listen):
        yield


@dataclass
class _Step:
    title: str
    total: int
    started: float
    done: int = 0

    @property
    def state(self) -> str:
        if self.total:
            return f"{visible(self.title)}: {self.done / self.total:.0%}"
        return f"{visible(self.title)}: still running after {time.monotonic() - self.started:.0f} s"


class _Lines:
    """A line when a step starts, and one on the latest step whenever nothing was printed for a while.

    That line comes from a thread, since a step may wait for minutes on one call into a child process.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._steps: list[_Step] = []
        self._printed = time.monotonic()
        self._closed = threading.Event()
        self._reporter = threading.Thread(target=self._report_while_quiet, daemon=True)

    def __enter__(self) -> Self:
        self._reporter.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self._reporter.join()

    def __call__(self, event: Event) -> None:
        with self._lock:
            if event.kind == "start":
                self._steps.append(_Step(event.text, event.amount, time.monotonic()))
                self._print(f"{visible(event.text)}...")
            elif event.kind == "advance":
                # A worker thread may still report after an error has ended its step.
                for step in self._named(event.text)[-1:]:
                    step.done += event.amount
            elif event.kind == "end":
                self._steps.remove(self._named(event.text)[-1])
            else:
                self._print(_sentence(event))

    def _named(self, title: str) -> list[_Step]:
        return [step for step in self._steps if step.title == title]

    def _print(self, line: str) -> None:
        if line:
            click.echo(line, err=True)
            self._printed = time.monotonic()

    def _report_while_quiet(self) -> None:
        while not self._closed.wait(QUIET_SECONDS / 10):
            with self._lock:
                if self._steps and time.monotonic() - self._printed > QUIET_SECONDS:
                    self._print(self._steps[-1].state)


def _sentence(event: Event) -> str:
    if event.kind == "warning" and event.text in said:
        return ""
    said.add(event.text)
    return ("Warning: " if event.kind == "warning" else "") + visible(event.text, keep="\n")

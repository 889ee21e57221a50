"""Progress on stderr: bars on a terminal, plain lines anywhere else."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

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
        with listening(_Lines()):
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
        elif sentence := _sentence(event):
            style = "yellow" if event.kind == "warning" else None
            bars.console.print(sentence, style=style, markup=False, highlight=False, emoji=False)

    with bars, listening(listen):
        yield


class _Lines:
    """A line when a step starts, and now and then one on how far a long one has come."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._steps: dict[str, tuple[int, int, float]] = {}

    def __call__(self, event: Event) -> None:
        with self._lock:
            if line := self._line(event):
                click.echo(line, err=True)

    def _line(self, event: Event) -> str | None:
        if event.kind == "start":
            self._steps[event.text] = (0, event.amount, time.monotonic())
            return f"{visible(event.text)}..."
        if event.kind != "advance":
            return None if event.kind == "end" else _sentence(event)
        done, total, printed = self._steps[event.text]
        due = total and time.monotonic() - printed > QUIET_SECONDS
        self._steps[event.text] = (done + event.amount, total, time.monotonic() if due else printed)
        return f"{visible(event.text)}: {(done + event.amount) / total:.0%}" if due else None


def _sentence(event: Event) -> str:
    if event.kind == "warning" and event.text in said:
        return ""
    said.add(event.text)
    return ("Warning: " if event.kind == "warning" else "") + visible(event.text, keep="\n")

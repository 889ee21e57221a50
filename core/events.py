"""Progress events. Stages report them; whoever runs the stages may listen."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Event:
    """`start`, `advance` and `end` describe the step named by `text`; the other kinds are sentences.

    `amount` is the step's total at `start` (0 if unknown), and the work just done at `advance`.
    """

    kind: Literal["start", "advance", "end", "note", "warning"]
    text: str
    amount: int = 0


Listener = Callable[[Event], None]

_listener: ContextVar[Listener] = ContextVar("listener", default=lambda event: None)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Send the events of everything inside the block to `listener`."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def note(text: str) -> None:
    _listener.get()(Event("note", text))


def warn(text: str) -> None:
    _listener.get()(Event("warning", text))


@contextmanager
def step(title: str, total: int = 0) -> Iterator[Callable[[int], None]]:
    """Announce a long step. The function that it yields reports work done, from any thread."""
    listener = _listener.get()
    listener(Event("start", title, total))
    try:
        yield lambda amount: listener(Event("advance", title, amount))
    finally:
        listener(Event("end", title))

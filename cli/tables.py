"""Printing for people. Whatever passes through here stays text: no markup, no escape sequences."""

import sys
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..core.visible import visible

# Logs are read on wide screens and searched by line, so off a terminal nothing is folded.
UNFOLDED = 100_000
COLOURS = {
    "passed": "green", "leave": "green", "current": "green", "published": "green", "repaired": "green",
    "limited": "yellow", "waived": "yellow", "repair": "yellow", "stale": "yellow", "would repair": "yellow",
    "failed": "bold red", "reconvert": "bold red", "unrepairable": "bold red",
    "not run": "dim", "unknown": "dim",
}  # fmt: skip


def say(text: str = "", style: str = "", *, stderr: bool = False) -> None:
    _console(stderr).print(Text(visible(text), style))


def show_table(titles: Sequence[str], rows: Iterable[Sequence[object]], *, stderr: bool = False) -> None:
    """The last column takes what room is left. A title that ends with `>` aligns its column to the right."""
    table = Table(box=None, pad_edge=False, show_header=any(titles), header_style="bold")
    for title in titles:
        table.add_column(
            Text(visible(title.removesuffix(">"))),
            justify="right" if title.endswith(">") else "left",
            overflow="fold",
        )
    for row in rows:
        table.add_row(*(Text(visible(str(cell)), COLOURS.get(str(cell), "")) for cell in row))
    console = _console(stderr)
    with console.capture() as captured:
        console.print(table)
    for line in captured.get().split("\n")[:-1]:
        print(line.rstrip(), file=console.file)


def _console(stderr: bool) -> Console:
    stream = sys.stderr if stderr else sys.stdout
    return Console(file=stream, width=None if stream.isatty() else UNFOLDED, highlight=False)

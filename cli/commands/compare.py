"""`compare`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ..command import Result, command
from ..options import taking

if TYPE_CHECKING:
    from ...formats.comparison import Comparison


@command(
    "compare",
    "dist/my-model hf://someone/my-model-GGUF --source owner/my-model",
    "a.gguf b.gguf --baseline BF16.gguf --text chats.jsonl",
)
@taking(click.argument("targets", metavar="FILE...", nargs=-1, required=True))
def compare(targets: tuple[str, ...], out: str = "dist", **options: Any) -> Result:
    """Run anyone's files of one model on the same text, and say which is better.

    A FILE is a GGUF file, a folder, hf://owner/repo or hf://owner/repo/NAME.gguf. Exits with 1 if a file
    could not be ranked.
    """
    from ... import pipeline

    result = pipeline.compare(*targets, out=out, **options)
    return Result(result, lambda: _show(result, Path(out)), int(bool(result.unranked)))


def _show(comparison: "Comparison", out: Path) -> None:
    from ..tables import say, show_table

    ranked = comparison.ranked
    # Names are long, so they stand once, above tables that give their numbers.
    show_table(["", ""], [(number, file.path) for number, file in ranked.items()])
    for columns in filter(None, (comparison.columns(), comparison.columns_by_text()) if ranked else ()):
        say()
        rows = [(number, *(cells.get(number, "") for cells in columns.values())) for number in ranked]
        show_table(["File", *(f"{title}>" for title in columns)], rows)
    say()
    for number, file in ranked.items():
        if file.audit != "leave":
            say(f"The audit of {number} says {file.audit}. {file.audit_reason}", "yellow")
    for file in comparison.unranked:
        say(f"{file.path} is not ranked: {file.standing}. {file.reason}", "bold red")
    for note in comparison.notes:
        say(note, "yellow")
    say(f"{comparison.method} The page is {out / 'comparison.html'}.")

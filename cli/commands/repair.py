"""`repair`."""

from typing import TYPE_CHECKING, Any

import click

from ..command import Result, command
from ..options import taking

if TYPE_CHECKING:
    from ...formats.outcomes import Repair


@command(
    "repair", "old.gguf --source openai-community/gpt2 --out repaired", "hf://your-name/gpt2-GGUF --publish"
)
@taking(click.argument("target"))
def repair(target: str, **options: Any) -> Result:
    """Put the same tensors under a corrected header, and gate the result.

    TARGET is a GGUF file, a folder or hf://owner/repo. Exits with 1 if a file cannot be repaired.
    """
    from ... import pipeline

    result = pipeline.repair(target, **options)
    return Result(result, lambda: _show_repair(result), int(not result.passed))


def _show_repair(result: "Repair") -> None:
    from ..tables import say, show_table

    for file in result.files:
        show_table(["", "", ""], [(file.status.replace("_", " "), file.path, file.reason)])
        if file.changes:
            rows = [
                (f"  {c.key}", *("(absent)" if v is None else v for v in (c.old, c.new)))
                for c in file.changes
            ]
            show_table(["  Key", "Old", "New"], rows)
    say(f"The result is in {result.url}." if result.url else "Nothing was written.")

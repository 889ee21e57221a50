"""`validate`, `audit` and `repair`: the gate on files that exist."""

from typing import TYPE_CHECKING, Any

import click

from .command import Result, command
from .options import FILE, FOLDER, GATE_OPTIONS, PULL_REQUEST, flag, source_option, taking

if TYPE_CHECKING:
    from ..formats.outcomes import Repair

FOUND_SOURCE = source_option("The source model.  [default: the card's base_model, else the header's]")


@command("validate", "gpt2-Q8_0.gguf --source openai-community/gpt2")
@taking(click.argument("file", type=FILE), source_option("The source model.", required=True), *GATE_OPTIONS)
def validate(file: str, source: str, **options: Any) -> Result:
    """Gate any GGUF file, whoever made it."""
    from .. import pipeline
    from .report_view import show_report

    report = pipeline.validate(file, source, **options)
    return Result(report, lambda: show_report(report), int(not report.passed))


@command("audit", "hf://your-name", "./models --source openai-community/gpt2")
@taking(click.argument("targets", metavar="TARGET...", nargs=-1, required=True), FOUND_SOURCE, *GATE_OPTIONS)
def audit(targets: tuple[str, ...], **options: Any) -> Result:
    """Judge published files from their headers, and advise.

    A TARGET is a GGUF file, a folder, hf://owner/repo or hf://owner. Exits with 1 if any file needs repair or
    reconversion.
    """
    from .. import pipeline
    from .tables import show_table

    result = pipeline.audit(*targets, **options)
    rows = [(file.advice, file.path, file.reason) for file in result.files]
    faulty = any(file.advice in ("repair", "reconvert") for file in result.files)
    return Result(result, lambda: show_table(["Advice", "File", "Why"], rows), int(faulty))


@command(
    "repair", "old.gguf --source openai-community/gpt2 --out mended", "hf://your-name/gpt2-GGUF --publish"
)
@taking(
    click.argument("target"),
    FOUND_SOURCE,
    click.option("--out", type=FOLDER, help="Write the repaired files here."),
    flag("--publish", "Replace the files where they stand, in one commit."),
    flag("--dry-run", "Only show the changes."),
    PULL_REQUEST,
    *GATE_OPTIONS,
)
def repair(target: str, **options: Any) -> Result:
    """Put the same tensors under a corrected header, and gate the result.

    TARGET is a GGUF file, a folder or hf://owner/repo. Exits with 1 if a file cannot be mended.
    """
    from .. import pipeline

    result = pipeline.repair(target, **options)
    return Result(result, lambda: _show_repair(result), int(not result.passed))


def _show_repair(result: "Repair") -> None:
    from .tables import say, show_table

    for file in result.files:
        show_table(["", "", ""], [(file.status.replace("_", " "), file.path, file.reason)])
        if file.changes:
            rows = [
                (f"  {c.key}", *("(absent)" if v is None else v for v in (c.old, c.new)))
                for c in file.changes
            ]
            show_table(["  Key", "Old", "New"], rows)
    say(f"The result is in {result.url}." if result.url else "Nothing was written.")


COMMANDS = (validate, audit, repair)

"""`validate`."""

from typing import Any

import click

from ..command import Result, command
from ..options import FILE, complete_source, taking


@command("validate", "gpt2-Q8_0.gguf --source openai-community/gpt2")
@taking(
    click.argument("file", type=FILE),
    click.option(
        "--source",
        metavar="SOURCE",
        required=True,
        shell_complete=complete_source,
        help="The model that the file was made from.",
    ),
)
def validate(file: str, source: str, **options: Any) -> Result:
    """Gate any GGUF file, whoever made it."""
    from ... import pipeline
    from ..report_view import show_report

    report = pipeline.validate(file, source, **options)
    return Result(report, lambda: show_report(report), int(not report.passed))

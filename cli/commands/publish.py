"""`publish`."""

from typing import Any

import click

from ..command import Result, command
from ..options import BUILD_OPTIONS, MAX_DISK, PULL_REQUEST, flag, taking


@command(
    "publish", "smollm2-135m-instruct --to hf://your-name/SmolLM2-135M-Instruct-GGUF", "gpt2 --to /srv/gpt2"
)
@taking(
    click.option("--to", metavar="DEST", help="hf://owner/repo or a folder.  [default: the recipe's]"),
    PULL_REQUEST,
    flag("--private", "Create the repository as a private one."),
    flag("--allow-public", "Publish openly although the source is gated or private."),
    MAX_DISK,
    *BUILD_OPTIONS,
)
def publish(source: str, **options: Any) -> Result:
    """Build what is stale at the destination, then publish it in one commit."""
    from ... import pipeline
    from ..report_view import show_report

    result = pipeline.publish(source, **options)
    return Result(result, lambda: show_report(result.report) if result.url and result.report else None)

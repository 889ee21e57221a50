"""`publish`."""

from typing import Any

import click

from ..command import Result, command
from ..options import ALLOW_PUBLIC, BUILD_OPTIONS, MAX_DISK, PULL_REQUEST, flag, taking


@command(
    "publish", "smollm2-135m-instruct --to hf://your-name/SmolLM2-135M-Instruct-GGUF", "gpt2 --to /srv/gpt2"
)
@taking(
    click.option("--to", metavar="DEST", help="hf://owner/repo or a folder.  [default: the recipe's]"),
    PULL_REQUEST,
    flag("--private", "Create the repository as a private one."),
    ALLOW_PUBLIC,
    MAX_DISK,
    *BUILD_OPTIONS,
    click.option(
        "--remove", metavar="FILE", multiple=True, help="Delete a GGUF file that the release leaves behind."
    ),
    flag("--dry-run", "List every file that would go or be removed, and who can read the destination."),
)
def publish(source: str, to: str | None = None, **options: Any) -> Result:
    """Build what is stale at the destination, then publish it in one commit."""
    from ...pipeline.commands.publish import update_publication
    from ..release_view import show_dry_run, show_publication

    publication, result = update_publication(source, to, options)
    if not result:
        return Result(publication, lambda: show_dry_run(publication))
    return Result(publication, lambda: show_publication(result, proposed="pr" in options))

"""`publish`."""

from typing import Any

import click

from ..command import Result, command
from ..options import SOURCE, taking


@command(
    "publish", "smollm2-135m-instruct --to hf://your-name/SmolLM2-135M-Instruct-GGUF", "gpt2 --to /srv/gpt2"
)
@taking(
    SOURCE,
    click.option(
        "--to",
        metavar="DEST",
        help="Where the release goes: hf://owner/repo or a folder.  [default: the recipe's]",
    ),
)
def publish(source: str, to: str | None = None, **options: Any) -> Result:
    """Build what is stale at the destination, then publish it in one commit."""
    from ...pipeline.commands.publish import update_publication
    from ..release_view import show_dry_run, show_publication

    publication, result = update_publication(source, to, options)
    if not result:
        return Result(publication, lambda: show_dry_run(publication))
    return Result(publication, lambda: show_publication(result, proposed="pr" in options))

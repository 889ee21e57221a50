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
    click.option(
        "--remove", metavar="FILE", multiple=True, help="Delete a GGUF file that the release leaves behind."
    ),
    flag("--replace-source", "Publish over a release that was made from another source."),
)
def publish(source: str, to: str | None = None, **options: Any) -> Result:
    """Build what is stale at the destination, then publish it in one commit."""
    from ...pipeline.commands.publish import update_publication
    from ..release_view import show_publication

    publication, result = update_publication(source, to, options)
    return Result(publication, lambda: show_publication(result, proposed="pr" in options))

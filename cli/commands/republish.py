"""`republish`."""

from typing import Any

import click

from ..command import Result, command
from ..options import (
    ADOPT,
    FOLDER,
    GPU_LAYERS,
    MAX_DISK,
    NAMES,
    PRUNE,
    PULL_REQUEST,
    RECIPES,
    REMAKE,
    REQUIRE,
    RUNTIME,
    THREADS,
    flag,
    taking,
)


@command("republish", "--dry-run", "my-recipe --cluster tcp://scheduler:8786")
@taking(
    NAMES,
    flag("--dry-run", "Print the plan and the sizes."),
    click.option("--only", metavar="SOURCE", help="Just this one of the models that the recipes cover."),
    click.option("--cluster", metavar="ADDRESS", help="A Dask scheduler, or `local`."),
    click.option("--out", type=FOLDER, help="The folder of the build folders.  [default: dist]"),
    MAX_DISK,
    PULL_REQUEST,
    ADOPT,
    PRUNE,
    REMAKE,
    REQUIRE,
    RUNTIME,
    GPU_LAYERS,
    RECIPES,
    THREADS,
    click.option(
        "--memory", "machine_memory", metavar="SIZE", help="The gate's cap, where a recipe has none."
    ),
)
def republish_command(names: tuple[str, ...] = (), **options: Any) -> Result:
    """Publish everything that is stale.

    One failure does not stop the rest. The exit code is the highest of those that failed.
    """
    from ...pipeline.commands.republish import republish
    from ..survey_view import survey_result

    return survey_result(republish(names, **options))

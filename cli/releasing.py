"""`publish`, `watch` and `republish`."""

from typing import TYPE_CHECKING, Any

import click

from ..core.sizes import human_size
from .command import Result, command
from .options import (
    ADOPT,
    BUILD_OPTIONS,
    FOLDER,
    MAX_DISK,
    PRUNE,
    PULL_REQUEST,
    RECIPES,
    THREADS,
    complete_source,
    flag,
    taking,
)

if TYPE_CHECKING:
    from ..formats.outcomes import Survey

NAMES = click.argument("names", metavar="[RECIPE]...", nargs=-1, shell_complete=complete_source)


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
    from .. import pipeline
    from .report_view import show_report

    result = pipeline.publish(source, **options)
    return Result(result, lambda: show_report(result.report) if result.url and result.report else None)


@command("watch", "", "--json")
@taking(NAMES, RECIPES, flag("--prune", "Count a quant that its recipe no longer lists as stale."))
def watch(names: tuple[str, ...] = (), **options: Any) -> Result:
    """List stale publications, and new models that a recipe watches for."""
    from ..pipeline import watching

    return _result(watching.watch(names, **options))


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
    RECIPES,
    THREADS,
)
def republish(names: tuple[str, ...] = (), **options: Any) -> Result:
    """Publish everything that is stale.

    One failure does not stop the rest. The exit code is the highest of those that failed.
    """
    from ..pipeline import republishing

    return _result(republishing.republish(names, **options))


def _result(survey: "Survey") -> Result:
    return Result(
        survey, lambda: _show_survey(survey), max((task.exit_code for task in survey.failed), default=0)
    )


def _show_survey(survey: "Survey") -> None:
    from .tables import say, show_table

    rows: list[tuple[str, ...]] = []
    for task in (*survey.failed, *survey.stale, *survey.published, *survey.current):
        sizes = [f"{name}: {human_size(size)}" for name, size in task.files.items()]
        details = [*(task.error or "").splitlines(), *task.reasons, *sizes, *filter(None, [task.url])]
        rows.append((task.status, task.recipe, task.source, task.destination, *(details[:1] or [""])))
        rows += [("", "", "", "", detail) for detail in details[1:]]
    if rows:
        show_table(["Status", "Recipe", "Source", "Destination", ""], rows)
    say(", ".join(f"{len(tasks)} {status}" for status, tasks in survey) + ".")


COMMANDS = (publish, watch, republish)

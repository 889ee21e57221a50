"""`watch`."""

from typing import Any

from ..command import Result, command
from ..options import NAMES, taking


@command("watch", "", "--json")
@taking(NAMES)
def watch_command(names: tuple[str, ...] = (), **options: Any) -> Result:
    """List stale publications, and new models that a recipe watches for."""
    from ...pipeline.commands.watch import watch
    from ..survey_view import survey_result

    return survey_result(watch(names, **options))

"""`republish`."""

from typing import Any

from ..command import Result, command
from ..options import NAMES, taking


@command("republish", "--dry-run", "my-recipe --cluster tcp://scheduler:8786")
@taking(NAMES)
def republish_command(names: tuple[str, ...] = (), **options: Any) -> Result:
    """Publish everything that is stale.

    One failure does not stop the rest. The exit code is the highest of those that failed.
    """
    from ...pipeline.commands.republish import republish
    from ..survey_view import survey_result

    return survey_result(republish(names, **options))

"""`convert`."""

from typing import Any

from ..command import Result, command
from ..options import SOURCE, taking


@command("convert", "./my-finetune --quant Q4_K_M")
@taking(SOURCE)
def convert_command(source: str, **options: Any) -> Result:
    """Build without the gate.

    The files cannot be published until `build` has passed them. `--json` prints the manifest.
    """
    from ...pipeline.commands.build import update_build
    from ..release_view import show_build

    result = update_build(source, options, gated=False)
    return Result(result.manifest, lambda: show_build(result, gated=False))

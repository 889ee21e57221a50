"""`convert`."""

from typing import Any

from ...core.sizes import human_size
from ..command import Result, command
from ..options import BUILD_OPTIONS, taking


@command("convert", "./my-finetune --quant Q4_K_M")
@taking(*BUILD_OPTIONS)
def convert_command(source: str, **options: Any) -> Result:
    """Build without the gate.

    The files cannot be published until `build` has passed them. `--json` prints the manifest.
    """
    from ...pipeline.commands.build import convert
    from ..tables import show_table

    manifest = convert(source, **options)
    rows = [(entry.name, human_size(entry.size)) for entry in manifest.files if entry.role != "document"]
    return Result(manifest, lambda: show_table(["File", "Size>"], rows))

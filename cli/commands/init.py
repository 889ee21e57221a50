"""`init`."""

from typing import Any

from ..command import Result, command
from ..options import SOURCE, taking


@command("init", "Qwen/Qwen3-4B --quant Q8_0 --quant Q4_K_M")
@taking(SOURCE)
def init(source: str, **options: Any) -> Result:
    """Write a recipe for a source.

    With --trust-remote-code, the recipe pins the hashes of the source's Python files as they are now.
    """
    from ...pipeline.commands.init import draft_recipe
    from ..tables import say

    path = draft_recipe(source, **options)
    return Result(
        {"name": path.stem, "path": str(path)}, lambda: say(f"Wrote {path}. Next: ggufpress build {path}")
    )

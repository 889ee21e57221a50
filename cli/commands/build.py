"""`build`."""

from typing import Any

from ..command import Result, command
from ..options import SOURCE, taking


@command(
    "build", "smollm2-135m-instruct", "openai-community/gpt2 --quant Q8_0 --quant Q4_K_M --out gpt2-gguf"
)
@taking(SOURCE)
def build(source: str, **options: Any) -> Result:
    """Download, convert, prove in llama.cpp, and write the card."""
    from ...pipeline.commands.build import update_build
    from ..release_view import show_build

    result = update_build(source, options)
    return Result(result.manifest.report, lambda: show_build(result, gated=True))

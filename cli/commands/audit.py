"""`audit`."""

from typing import Any

import click

from ..command import Result, command
from ..options import taking


@command("audit", "hf://your-name", "./models --source openai-community/gpt2")
@taking(click.argument("targets", metavar="TARGET...", nargs=-1, required=True))
def audit(targets: tuple[str, ...], **options: Any) -> Result:
    """Judge published files from their headers, and advise.

    A TARGET is a GGUF file, a folder, hf://owner/repo or hf://owner. Exits with 1 if any file needs repair or
    reconversion.
    """
    from ... import pipeline
    from ..tables import show_table

    result = pipeline.audit(*targets, **options)
    rows = [(file.advice, file.path, file.source or "", file.reason) for file in result.files]
    faulty = any(file.advice in ("repair", "reconvert") for file in result.files)
    return Result(result, lambda: show_table(["Advice", "File", "Source", "Why"], rows), int(faulty))

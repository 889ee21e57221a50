"""`count`."""

import sys
from typing import TYPE_CHECKING, Any

import click

from ...core import events
from ...core.errors import UsageError
from ..command import Result, command
from ..options import SOURCE, flag, taking

if TYPE_CHECKING:
    from ...formats.usage import Counts


SPREADS = {
    "prompt": "prompt_tokens",
    "completion": "completion_tokens",
    "reasoning": "reasoning_tokens",
    "total": "total_tokens",
}


@command("count", "smollm2-135m-instruct chats.jsonl --max-tokens 8192")
@taking(
    SOURCE,
    click.argument("file", type=click.Path(dir_okay=False, allow_dash=True)),
    flag("--ids", "Give each row's prompt ids too."),
    click.option(
        "--max-tokens",
        type=click.IntRange(min=0),
        metavar="N",
        help="List the rows of more than N tokens, and exit with 1 if there are any.",
    ),
)
def count(source: str, file: str, **options: Any) -> Result:
    """Count the tokens of prompts, chats and completions.

    SOURCE may also be a GGUF file. FILE is JSON Lines, a JSON array, or - for standard input.
    Exits with 2 if a row cannot be counted.
    """
    from ... import pipeline

    counts = pipeline.count(source, sys.stdin.buffer if file == "-" else file, **options)
    for row in counts.rows:
        for warning in row.warnings:
            events.warn(f"line {row.line}: {warning}")
        if row.error:
            events.note(f"Error: {row.error}")
    exit_code = UsageError.exit_code if counts.errors else int(bool(counts.over_max))
    return Result(counts, lambda: _show_counts(counts), exit_code)


def _show_counts(counts: "Counts") -> None:
    from ..tables import say, show_table

    for row in counts.rows:
        if row.prompt_ids is not None:
            click.echo(f"line {row.line}: {' '.join(map(str, row.prompt_ids))}")
    summary = counts.summary
    spreads = {title: spread for title, name in SPREADS.items() if (spread := getattr(summary, name))}
    rows = [
        (title, s.min, f"{s.mean:.1f}", s.p50, s.p90, s.p99, s.max, s.sum) for title, s in spreads.items()
    ]
    show_table(["Tokens", "Min>", "Mean>", "P50>", "P90>", "P99>", "Max>", "Sum>"], rows)
    say(f"{summary.rows - summary.errors:,} of {summary.rows:,} rows counted.")
    for row in counts.over_max:
        click.echo(f"line {row.line}: {row.total_tokens} tokens, over {summary.max_tokens}")

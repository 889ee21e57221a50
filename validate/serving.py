"""Choosing the file that a check uses as a client would."""

from collections.abc import Sequence

from ..formats.output import Output
from ..formats.report import Check, not_run, of_memory
from .subject import Results


def largest_runnable(outputs: Sequence[Output], memory: int, results: Results, name: str) -> Output | Check:
    """The largest sound file that fits in memory, or else why the check of this name cannot run."""
    failures = [check for check in (*results.earlier, *results.this_run) if check.status == "failed"]
    broken = {file for check in failures for file in check.files}
    sound = [output for output in outputs if not output.damage and broken.isdisjoint(output.names)]
    if not sound:
        failed = dict.fromkeys(check.name for check in failures if check.files)
        return not_run(name, f"Every file failed an earlier check: {', '.join(failed)}.")
    fitting = [output for output in sound if output.size <= memory]
    if not fitting:
        least = min(output.size for output in sound)
        return not_run(name, "No sound file fits in the memory allowed.", shortage=of_memory(least))
    return max(fitting, key=lambda output: output.size)


def context_of(output: Output, wanted: int) -> int:
    """So many tokens, or as many as the model takes."""
    header = output.headers[0]
    longest = header.get(f"{header.get('general.architecture')}.context_length")
    return min(wanted, longest) if isinstance(longest, int) else wanted

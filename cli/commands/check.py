"""`check`."""

from typing import TYPE_CHECKING, Any

from ...core.sizes import human_size
from ..command import Result, command
from ..options import SOURCE, taking

if TYPE_CHECKING:
    from ...formats.outcomes import Forecast


@command("check", "Qwen/Qwen3-4B --quant Q4_K_M --max-disk 40G")
@taking(SOURCE)
def check_command(source: str, **options: Any) -> Result:
    """Judge a source without its weights, and print what a build takes."""
    from ...pipeline.commands.check import check

    forecast = check(source, **options)
    return Result(
        forecast, lambda: _show_forecast(forecast, "max_disk" in options), int(not forecast.report.passed)
    )


def _show_forecast(forecast: "Forecast", has_max_disk: bool) -> None:
    from ..report_view import show_report
    from ..tables import say, show_table

    report = forecast.report
    done = tuple(check for check in report.checks if check.name not in forecast.planned_checks)
    show_report(report.model_copy(update={"checks": done}))
    say()
    show_table(["Check in a build", ""], forecast.planned_checks.items())
    for limit in forecast.limits:
        say(f"Limit {limit.name}: {limit.description}")
    say()
    show_table(["File", "Size>"], [(name, human_size(size)) for name, size in forecast.files.items()])
    say()
    say(f"To download: {human_size(forecast.download)}.")
    if not has_max_disk:
        say(f"Disk to build: {human_size(forecast.disk, up=True)}.")
    publishing = f"Disk to publish: {human_size(forecast.disk_to_publish, up=True)}"
    if forecast.disk_to_publish > forecast.disk and not has_max_disk:
        publishing += ", since that measures quality on more tokens"
    say(f"{publishing}.")
    if forecast.smallest_disk < forecast.disk_to_publish:
        least = human_size(forecast.smallest_disk, up=True)
        say(f"With --max-disk, `publish` can work in batches on as little as {least}.")
    if has_max_disk:
        batches = "; ".join(", ".join(batch) for batch in forecast.batches)
        say(f"Within your --max-disk it takes {human_size(forecast.disk)}. The batches are: {batches}.")
    say(f"Memory: about {human_size(forecast.memory)}.")
    if forecast.calibration_seconds:
        say(f"Calibrating and rounding: about {_in_words(forecast.calibration_seconds)} on this machine.")
    kind = f" as {forecast.architecture}" if forecast.architecture else ""
    say(f"{forecast.source.id} {f'will convert{kind}' if report.passed else 'would fail the gate'}.", "bold")


def _in_words(seconds: int) -> str:
    if seconds >= 2 * 3600:
        return f"{round(seconds / 3600)} hours"
    if seconds >= 2 * 60:
        return f"{round(seconds / 60)} minutes"
    return "a minute"

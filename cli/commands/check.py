"""`check`."""

from typing import TYPE_CHECKING, Any

from ...core.sizes import human_size
from ..command import Result, command
from ..options import BUILD_OPTIONS, MAX_DISK, taking

if TYPE_CHECKING:
    from ...formats.outcomes import Forecast


@command("check", "Qwen/Qwen3-4B --quant Q4_K_M --max-disk 40G")
@taking(*BUILD_OPTIONS, MAX_DISK)
def check_command(source: str, **options: Any) -> Result:
    """Judge a source without its weights, and print what a build takes."""
    from ...pipeline.commands.check import check

    forecast = check(source, **options)
    return Result(forecast, lambda: _show_forecast(forecast), int(not forecast.report.passed))


def _show_forecast(forecast: "Forecast") -> None:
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
    say(f"Disk: {human_size(forecast.disk)}. To download: {human_size(forecast.download)}.")
    say(
        f"Smallest disk that works, with `publish --max-disk`: {human_size(forecast.smallest_disk, up=True)}."
    )
    say(f"Batches: {'; '.join(', '.join(batch) for batch in forecast.batches)}.")
    say(f"Memory: about {human_size(forecast.memory)}.")
    kind = f" as {forecast.architecture}" if forecast.architecture else ""
    say(f"{forecast.source.id} {f'will convert{kind}' if report.passed else 'would fail the gate'}.", "bold")

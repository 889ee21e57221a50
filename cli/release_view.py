"""The end of `build`, `convert` and `publish` in the terminal: what happened, and where it is."""

from ..core.sizes import human_size
from ..pipeline.stages.commit import Committed
from .report_view import show_report
from .tables import say, show_table


def show_build(result: Committed, *, gated: bool) -> None:
    manifest = result.manifest
    if not gated:
        rows = [(entry.name, human_size(entry.size)) for entry in manifest.files if entry.role != "document"]
        show_table(["File", "Size>"], rows)
    elif manifest.report:
        show_report(manifest.report.model_copy(update={"notes": result.new_notes}))
    labels = ["The vocabulary" if label == "vocab" else label for label in manifest.quants]
    held = f"{', '.join(labels)} {'is' if len(labels) == 1 else 'are'} in {result.address}"
    if not result.url:
        say(f"{held}.")
    else:
        say(
            f"{held}, with README.md and report.html."
            if gated
            else f"{held}. The gate has not run: `ggufpress build` runs it."
        )


def show_publication(result: Committed, *, proposed: bool) -> None:
    if not result.url:
        say(f"{result.address} holds {', '.join(result.manifest.quants)}, and did not change.")
        return
    if report := result.manifest.report:
        show_report(report.model_copy(update={"notes": result.new_notes}))
    quants = ", ".join(result.manifest.quants)
    say(f"{'Proposed' if proposed else 'Published'} {quants}: {result.url}")

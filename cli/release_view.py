"""The end of `build`, `convert` and `publish` in the terminal: what happened, and where it is."""

from ..core.sizes import human_size
from ..formats.outcomes import Publication
from ..pipeline.stages.commit import Committed
from .report_view import show_report
from .tables import say, show_table


def show_build(result: Committed, *, gated: bool) -> None:
    manifest = result.manifest
    labels = ["The vocabulary" if label == "vocab" else label for label in manifest.quants]
    held = f"{', '.join(labels)} {'is' if len(labels) == 1 else 'are'} in {result.address}"
    if gated:
        _show_report(result, f"{held}, with README.md and report.html.")
        return
    rows = [(entry.name, human_size(entry.size)) for entry in manifest.files if entry.role != "document"]
    show_table(["File", "Size>"], rows)
    say(f"{held}. This command runs no checks: `ggufpress build` does.")


def show_publication(result: Committed, *, proposed: bool) -> None:
    quants = ", ".join(result.manifest.quants)
    if result.url:
        _show_report(result, f"{'Proposed' if proposed else 'Published'} {quants}: {result.url}")
    else:
        say(f"{result.address} holds {quants}, and did not change.")


def show_dry_run(publication: Publication) -> None:
    rows = [
        (file.name, file.kind, "" if file.size is None else human_size(file.size))
        for file in publication.planned
    ]
    if rows:
        show_table(["Would be sent", "Kind", "Size>"], rows)
    else:
        say(f"{publication.destination} is up to date, so no file would be sent.")
    for name in publication.removed:
        say(f"{name} would be removed.")
    say(f"{publication.readers} Nothing was built or sent.", "bold")


def _show_report(result: Committed, ending: str) -> None:
    assert result.manifest.report
    show_report(result.manifest.report, ending=ending)

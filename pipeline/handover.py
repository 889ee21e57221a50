"""Committing a release to a place that may hold other people's work."""

import hashlib
from collections.abc import Iterable

from ..core import events
from ..core.errors import UsageError
from ..formats.file_names import resolve_tag
from ..formats.manifest import MANIFEST, FileEntry, Manifest, encode_record
from ..hub.card import render_card
from ..hub.destination import Destination
from ..hub.marked_block import with_block
from ..hub.plot import PLOT, plot_quality
from ..hub.report_page import render_report
from ..hub.source_card import README
from .inputs import Inputs
from .job import Job
from .release import Release

REPORT_JSON, REPORT_HTML = "report.json", "report.html"
DOCUMENTS = (MANIFEST, REPORT_JSON, REPORT_HTML, PLOT)


def require_ownership(destination: Destination, names: Iterable[str], job: Job) -> None:
    """ggufpress owns what its manifest lists, and nothing else."""
    old = Release.found_in(destination.files)
    owned = {MANIFEST, *(entry.name for entry in old.manifest.files)} if old else set()
    present = destination.files.sizes if destination.files else {}
    foreign = sorted(name for name in {*names} - owned if name in present)
    if foreign and not job.options.get("adopt"):
        raise UsageError(
            f"{destination.address} already holds {', '.join(foreign)}, which ggufpress did not write.",
            "Pass --adopt to replace them, or choose another place.",
        )


def hand_over(manifest: Manifest, inputs: Inputs, destination: Destination, old: Release | None) -> str:
    """Add the documents to the staged files, and commit. Returns where the result is."""
    documents = _reports(manifest)
    card = render_card(manifest, inputs.job.card, inputs.job.recipe.card.text, destination.repo)
    theirs = _edited_readme(destination, old)
    if theirs is None:
        documents[README] = card.front_matter.encode() + with_block(b"", card.body)
    else:
        destination.stage_bytes(README, with_block(theirs, card.body))
    entries = [
        FileEntry(name=name, role="document", size=len(data), sha256=hashlib.sha256(data).hexdigest())
        for name, data in documents.items()
    ]
    manifest = manifest.model_copy(
        update={"files": (*manifest.files, *entries), "card": inputs.of_card(destination.repo)}
    )
    names = {entry.name for entry in manifest.files}
    require_ownership(destination, {MANIFEST, *names} - {README}, inputs.job)
    for name, data in {**documents, MANIFEST: encode_record(manifest)}.items():
        destination.stage_bytes(name, data)
    obsolete = (
        {e.name for e in old.manifest.files} & old.files.sizes.keys() - names - {README} if old else set()
    )
    _warn_of_shadowed_tags(manifest, destination, obsolete)
    commit = f" at {manifest.source.commit[:12]}" if manifest.source.commit else ""
    return destination.commit(
        f"Publish {', '.join(manifest.quants)} of {manifest.source.id}{commit}", obsolete
    )


def _reports(manifest: Manifest) -> dict[str, bytes]:
    if not manifest.report:
        return {}
    documents = {
        REPORT_JSON: encode_record(manifest.report),
        REPORT_HTML: render_report(manifest.report).encode(),
    }
    if plot := plot_quality(manifest.report):
        documents[PLOT] = plot.encode()
    return documents


def _edited_readme(destination: Destination, old: Release | None) -> bytes | None:
    """The README, unless it is absent or exactly as ggufpress wrote it."""
    if not destination.files or README not in destination.files.sizes:
        return None
    ours = [entry for entry in old.manifest.files if entry.name == README] if old else []
    return None if old and ours and not old.damage(ours) else destination.files.read(README)


def _warn_of_shadowed_tags(manifest: Manifest, destination: Destination, obsolete: set[str]) -> None:
    if not destination.repo or not destination.files:
        return
    names = {*destination.files.sizes, *(entry.name for entry in manifest.files)} - obsolete
    for quant in manifest.quants:
        meant = manifest.of_quant(quant)[0]
        if meant.role == "model" and (found := resolve_tag(names, quant)) != meant.name:
            events.warn(
                f"`-hf {destination.repo}:{quant}` will get {found}, not {meant.name}. Rename or remove it."
            )

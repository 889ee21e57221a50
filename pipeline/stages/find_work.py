"""Stage: open the build folder and the destination, and find what each of them lacks."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from ...core import events
from ...core.background import in_background
from ...core.errors import UsageError
from ...formats.manifest import Manifest
from ...formats.report import Check, not_run
from ...hub.destination import Destination
from ...hub.folder_destination import open_folder
from ...validate.gate import is_installed, require_publishable, with_waivers
from ..release.artifact import VOCABULARY, Artifact, find_artifact, wanted_artifacts
from ..release.destinations import open_destination, require_consent
from ..release.documents import card_layout, check_front_matter
from ..release.left_behind import files_to_delete
from ..release.staleness import Staleness, assess, assess_publication, stale_file, stale_verdict
from ..release.stored import Release, select, without_verdicts
from ..source import Source


@dataclass(frozen=True)
class Update:
    """A place, the release that stands there, what of that is `stale`, and the part that is `kept`."""

    place: Destination
    old: Release | None
    stale: Staleness
    kept: Manifest | None


@dataclass(frozen=True)
class Work:
    """A `publication` goes through the `build` folder, unless it needs no new file or disk is short."""

    source: Source
    gated: bool
    build: Update | None
    publication: Update | None
    scratch: Path
    # These may hold bytes to reuse.
    releases: Sequence[Release]

    @property
    def updates(self) -> list[Update]:
        """New files go to the first."""
        return [update for update in (self.build, self.publication) if update]

    @property
    def artifacts(self) -> tuple[Artifact, ...]:
        """What is to be made."""
        return tuple(self.updates[0].stale.redo)

    @property
    def kept_checks(self) -> list[Check]:
        checks: list[Check] = []
        for update in reversed(self.updates):
            if update.kept and update.kept.report:
                checks += update.kept.report.checks
        return checks


@contextmanager
def find_work(source: Source, gated: bool, to: str | None) -> Iterator[Work]:
    """Folders stay locked until the block ends."""
    card_layout(source)  # A fault in it should not wait for the end of the build.
    with ExitStack() as stack:
        publication = None
        if to:
            publication = _publication_update(source, stack.enter_context(open_destination(to, source)))
            if not publication.stale.redo:
                yield Work(source, gated, None, publication, Path(), ())
                return
        folder = stack.enter_context(open_folder(source.out))
        in_folder = Release.found_in(folder.files)
        build = None
        if publication and source.options.max_disk:
            folder.prove_access()  # For its scratch files alone.
        else:
            wanted = tuple(publication.stale.redo) if publication else wanted_artifacts(source)
            build = _build_update(source, folder, in_folder, wanted, gated)
        releases = tuple(filter(None, [in_folder, publication.old if publication else None]))
        work = Work(source, gated, build, publication, folder.scratch, releases)
        if work.artifacts and publication and not is_installed("torch"):
            unproved = [not_run("source_outputs", "torch is not installed.")]
            require_publishable(with_waivers(unproved, source.recipe.waivers))
        if work.artifacts and not source.options.vocab_only:
            # A folder's weights take a while to hash.
            in_background(lambda: source.weights_digest, source.options.thread_count)
        yield work


def _publication_update(source: Source, destination: Destination) -> Update:
    old = Release.found_in(destination.files)
    stale = assess_publication(old, source, destination.repo)
    stale = replace(stale, delete=files_to_delete(destination, old, source))
    if stale.reasons:
        require_consent(destination, source)
        check_front_matter(source, destination, old)
    _announce(destination, old, stale)
    if not old:
        return Update(destination, None, stale, None)
    going = {*stale.remove, *(artifact.label for artifact in stale.redo)}
    return Update(destination, old, stale, select(old.manifest, set(old.manifest.quants) - going))


def _build_update(
    source: Source, folder: Destination, old: Release | None, wanted: Sequence[Artifact], gated: bool
) -> Update:
    """Quants that were not asked for stay for as long as they are current."""
    others = _still_current(source, old, wanted) if old else {}
    stale = assess(old, source, wanted, gated=gated, repo=None)
    stale = replace(stale, remove=tuple(label for label in stale.remove if label not in others))
    _announce(folder, old, stale)
    if not old:
        return Update(folder, None, stale, None)
    staying = [*others.values(), *(artifact for artifact in wanted if artifact not in stale.redo)]
    lapsed = {artifact.label for artifact in staying if stale_verdict(old, source, artifact)}
    kept = select(without_verdicts(old.manifest, lapsed), [artifact.label for artifact in staying])
    return Update(folder, old, stale, kept)


def _still_current(source: Source, old: Release, wanted: Sequence[Artifact]) -> dict[str, Artifact]:
    replaced = {artifact.label for artifact in (*wanted, VOCABULARY)}
    others = {label: find_artifact(source, label) for label in old.manifest.quants if label not in replaced}
    if source.options.prune:
        others = {
            label: artifact for label, artifact in others.items() if artifact in wanted_artifacts(source)
        }
    if others and VOCABULARY in wanted:
        raise UsageError(
            f"The build folder holds {', '.join(others)}, which a vocabulary alone would replace.",
            "Give --vocab-only another --out, or pass --prune.",
        )
    return {label: each for label, each in others.items() if each and not stale_file(old, source, each)}


def _announce(place: Destination, old: Release | None, stale: Staleness) -> None:
    """Say why the place will change, once it is sure that it may."""
    if not stale.reasons:
        events.note(f"Nothing to do: {place.address} is up to date.")
        return
    place.prove_access()
    for reason in stale.reasons if old else ():
        events.note(f"{place.address}: {reason}.")

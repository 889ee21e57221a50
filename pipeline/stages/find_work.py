"""Stage: open the build folder and the destination, and find what each of them lacks.

Only manifests and hashes are compared, so a run with nothing to do ends here, without a download.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from ...core import events
from ...core.background import in_background
from ...formats.manifest import Manifest
from ...formats.report import Check, not_run
from ...hub.destination import Destination
from ...hub.folder_destination import open_folder
from ...validate.gate import is_installed, require_publishable, with_waivers
from ..release.artifact import Artifact
from ..release.destinations import open_destination
from ..release.documents import card_layout, check_front_matter
from ..release.left_behind import files_to_delete
from ..release.readers import require_consent
from ..release.staleness import Staleness, assess_build, assess_publication, stale_verdict
from ..release.stored import Release, select, without_verdicts
from ..request import Request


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

    request: Request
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
def find_work(request: Request, gated: bool, to: str | None) -> Iterator[Work]:
    """Folders stay locked until the block ends."""
    card_layout(request)  # A fault in it should not wait for the end of the build.
    with ExitStack() as stack:
        publication = None
        if to:
            publication = publication_update(request, stack.enter_context(open_destination(to, request)))
            _announce(publication)
            if not publication.stale.redo:
                yield Work(request, gated, None, publication, Path(), ())
                return
        folder = stack.enter_context(open_folder(request.out))
        in_folder = Release.found_in(folder.files)
        build = None
        if publication and request.options.max_disk:
            folder.prove_access()  # For its scratch files alone.
        else:
            build = build_update(request, folder, publication, gated)
            _announce(build)
        releases = tuple(filter(None, [in_folder, publication.old if publication else None]))
        work = Work(request, gated, build, publication, folder.scratch, releases)
        if (
            work.artifacts
            and publication
            and not request.checkpoint.reference_file
            and not is_installed("torch")
        ):
            unproved = not_run("source_outputs", "torch is not installed.").model_copy(
                update={"needs": "torch"}
            )
            require_publishable(with_waivers([unproved], request.recipe.waivers))
        if work.artifacts and not request.options.vocab_only:
            # A folder's weights take a while to hash.
            in_background(lambda: request.checkpoint.weights_digest, request.options.thread_count)
        yield work


def publication_update(request: Request, destination: Destination) -> Update:
    """Changes nothing."""
    old = Release.found_in(destination.files)
    stale = assess_publication(old, request, destination.address, destination.repo)
    stale = replace(stale, delete=files_to_delete(destination, old, request))
    if stale.reasons or request.recipe.destination.private:
        require_consent(destination, request)
    if stale.reasons:
        check_front_matter(request, destination, old)
    return Update(destination, old, stale, _kept(old.manifest, stale) if old else None)


def build_update(request: Request, folder: Destination, publication: Update | None, gated: bool) -> Update:
    """Changes nothing. A quant that stays without being asked for loses a verdict that no longer holds."""
    old = Release.found_in(folder.files)
    stale = assess_build(old, request, list(publication.stale.redo) if publication else [], gated=gated)
    if not old:
        return Update(folder, None, stale, None)
    lapsed = {artifact.label for artifact in stale.current if stale_verdict(old, request, artifact)}
    return Update(folder, old, stale, _kept(without_verdicts(old.manifest, lapsed), stale))


def _kept(manifest: Manifest, stale: Staleness) -> Manifest:
    return select(manifest, [artifact.label for artifact in stale.current], without=stale.withdraw)


def _announce(update: Update) -> None:
    """Say why the place will change, once it is sure that it may."""
    place = update.place
    if not update.stale.reasons:
        events.note(f"Nothing to do: {place.address} is up to date.")
        return
    place.prove_access()
    for reason in update.stale.reasons if update.old else ():
        events.note(f"{place.address}: {reason}.")

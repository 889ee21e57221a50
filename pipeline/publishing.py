"""`publish`: build what the destination lacks, then hand all of it over at once."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from ..core import events
from ..core.addresses import hub_address, is_hub_id
from ..core.errors import UsageError, system_errors_explained
from ..formats.manifest import Manifest
from ..formats.outcomes import Publication
from ..hub.destination import Destination
from ..hub.folder_destination import open_folder
from ..hub.hub_destination import HubDestination
from ..recipes.table import parse_size
from .building import failure_reported, update_folder
from .handover import hand_over, require_ownership
from .inputs import Inputs
from .job import Job, open_job
from .options import PathLike, PublishOptions, reject_unknown
from .production import Order, produce
from .release import Release, join, select
from .staleness import Staleness, assess
from .verdicts import require_proof


@system_errors_explained()
def publish(source: PathLike, to: PathLike | None = None, **options: Unpack[PublishOptions]) -> Publication:
    """Send what is stale to `to`, which is `hf://owner/repo` or a folder. The default is the recipe's."""
    reject_unknown(options, PublishOptions)
    if options.get("vocab_only"):
        raise UsageError("A file without tensors cannot be published.", "Leave out --vocab-only.")
    return publish_job(open_job(source, options), os.fspath(to) if to else None)


def publish_job(job: Job, to: str | None = None) -> Publication:
    address, inputs = destination_address(job, to), Inputs(job)
    if not hub_repo(address) and Path(address).resolve() == job.out.resolve():
        raise UsageError(f"{address} is the build folder itself.", "Give --to or --out another folder.")
    with open_destination(address, job) as destination:
        old = Release.found_in(destination.files)
        stale = assess_publication(old, inputs, destination.repo)
        publication = Publication(source=job.origin, destination=address, reasons=stale.reasons)
        if old and not stale.reasons:
            events.note(f"Nothing to do: {address} is up to date.")
            return publication.model_copy(update={"report": old.manifest.report})
        _require_consent(job, destination)
        destination.prove_access()
        for reason in stale.reasons if old else ():
            events.note(f"{address}: {reason}.")
        manifest = _stage(inputs, stale, destination, old)
        assert manifest.report
        require_proof(manifest.report.checks)
        url = hand_over(manifest, inputs, destination, old)
    events.note(f"Published: {url}" if destination.repo else f"Published to the folder {url}.")
    names = tuple(entry.name for entry in manifest.files)
    return publication.model_copy(update={"url": url, "files": names, "report": manifest.report})


def destination_address(job: Job, to: str | None = None) -> str:
    address = to or job.recipe.destination.to
    if not address:
        raise UsageError(
            "No destination was given.",
            "Pass --to hf://owner/repo or a folder (with make: TO=…), or set destination.to in the recipe.",
        )
    address = address.replace("{name}", job.origin.id.rpartition("/")[2])
    return f"hf://{repo}" if (repo := hub_repo(address)) else str(Path(address).expanduser())


def hub_repo(address: str) -> str | None:
    """The repository that an address names, or None for a folder."""
    repo, revision = hub_address(address) or ("", None)
    if not repo and "://" not in address:
        return None
    if not is_hub_id(repo) or revision not in (None, "main"):
        raise UsageError(f"{address} is not a destination.", "Write hf://owner/repo, or name a folder.")
    return repo


@contextmanager
def open_destination(address: str, job: Job) -> Iterator[Destination]:
    if repo := hub_repo(address):
        yield HubDestination(
            repo, private=job.recipe.destination.private, pull_request=bool(job.options.get("pr"))
        )
    elif job.options.get("pr"):
        raise UsageError("A folder has no pull requests.", "Leave out --pr, or publish to hf://owner/repo.")
    else:
        with open_folder(Path(address)) as folder:
            yield folder


def assess_publication(old: Release | None, inputs: Inputs, repo: str | None) -> Staleness:
    """Unless it is pruned, a published quant stays part of the release, and is kept current."""
    job = inputs.job
    if old and old.manifest.source.id.lower() != job.origin.id.lower():
        raise UsageError(
            f"The destination holds a release of {old.manifest.source.id}, not of {job.origin.id}.",
            "Publish elsewhere. If the source was only renamed, delete manifest.json there and pass --adopt.",
        )
    wanted = job.quants
    if old and not job.options.get("prune"):
        if lost := [quant for quant in old.manifest.quants if not job.defines(quant)]:
            raise UsageError(
                f"The destination holds {', '.join(lost)}, which the recipe does not define.",
                "Put the mix back in the recipe, or pass --prune to remove it.",
            )
        wanted += tuple(quant for quant in old.manifest.quants if quant not in wanted)
    return assess(old, inputs, wanted, gated=True, repo=repo)


def _require_consent(job: Job, destination: Destination) -> None:
    if job.restricted and destination.is_public and not job.recipe.destination.allow_public:
        raise UsageError(
            f"{job.origin.id} is gated or private, and {destination.address} would be open to all.",
            "Pass --private for a private repository or, if the licence allows it, --allow-public.",
        )


def _stage(inputs: Inputs, stale: Staleness, destination: Destination, old: Release | None) -> Manifest:
    job, kept = inputs.job, None
    if old:
        kept = select(old.manifest, [q for q in old.manifest.quants if q not in (*stale.redo, *stale.remove)])
        if not stale.redo:
            return kept
    order = Order(
        quants=tuple(stale.redo),
        releases=[old] if old else [],
        known=kept.report.checks if kept and kept.report else (),
        bound_for=destination,
    )
    with open_folder(job.out) as folder:
        if max_disk := job.options.get("max_disk"):
            folder.prove_access()
            releases = [*filter(None, [Release.found_in(folder.files)]), *order.releases]
            order = replace(order, releases=releases, max_disk=parse_size(max_disk, "--max-disk"))
            with failure_reported(job.out):
                return join(produce(inputs, order, destination, folder.scratch), kept)
        built = select(update_folder(folder, inputs, order), order.quants)
        assert built.report
        require_proof(built.report.checks)
        require_ownership(destination, (entry.name for entry in built.files), job)
        for entry in built.files:
            destination.stage(entry.name, job.out / entry.name, entry.sha256)
        return join(built, kept)

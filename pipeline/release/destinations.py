"""Where a release goes, and which files there are ggufpress's own."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ...core.errors import UsageError
from ...formats.manifest import MANIFEST
from ...hub.destination import Destination
from ...hub.folder_destination import FolderDestination, open_folder
from ...hub.hub_destination import HubDestination
from ...recipes.catalogue import HUB_PREFIX, parse_model_id
from ..request import Request
from .stored import Release


def destination_address(request: Request, to: str | None = None) -> str:
    address = to or request.recipe.destination.to
    if not address:
        raise UsageError(
            "No destination was given.",
            "Pass --to hf://owner/repo or a folder (with make: TO=…), or set destination.to in the recipe.",
        )
    address = address.replace("{name}", request.checkpoint.name)
    repo = hub_repo(address)
    return f"hf://{repo}" if repo else str(Path(address).expanduser())


def hub_repo(address: str) -> str | None:
    """The repository that an address names, or None for a folder."""
    if not HUB_PREFIX.match(address) and "://" not in address:
        return None
    repo, revision = parse_model_id(address)
    if not repo or revision not in (None, "main"):
        raise UsageError(f"{address} is not a destination.", "Write hf://owner/repo, or name a folder.")
    return repo


def look_at_destination(address: str, request: Request) -> Destination:
    """As it is now, with nothing locked or created."""
    repo = hub_repo(address)
    if repo:
        return HubDestination(
            repo, private=request.recipe.destination.private, pull_request=request.options.pr
        )
    if request.options.pr:
        raise UsageError("A folder has no pull requests.", "Leave out --pr, or publish to hf://owner/repo.")
    if Path(address).resolve() == request.out.resolve():
        raise UsageError(f"{address} is the build folder itself.", "Give --to or --out another folder.")
    return FolderDestination(Path(address))


@contextmanager
def open_destination(address: str, request: Request) -> Iterator[Destination]:
    destination = look_at_destination(address, request)
    if destination.repo:
        yield destination
    else:
        with open_folder(Path(address), "--to") as folder:
            yield folder


def require_ownership(destination: Destination, names: Iterable[str], request: Request) -> None:
    """ggufpress owns what its manifest lists, and nothing else."""
    old = Release.found_in(destination.files)
    owned = {MANIFEST, *(entry.name for entry in old.manifest.files)} if old else set()
    present = destination.files.sizes if destination.files else {}
    foreign = sorted(name for name in {*names} - owned if name in present)
    if foreign and not request.options.adopt:
        raise UsageError(
            f"{destination.address} already holds {', '.join(foreign)}, which ggufpress did not write.",
            "Pass --adopt to replace them, or choose another place.",
        )

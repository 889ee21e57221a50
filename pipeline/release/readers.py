"""Who can read a destination, and whether they may have this source. Nothing else decides that."""

from collections.abc import Iterator

from ...core.errors import AccessError, UsageError
from ...core.overlay import AdaptedFiles
from ...core.source import FolderFiles, SourceFiles
from ...hub.destination import Destination
from ...hub.files import HubFiles, visibility_of
from ..fine_tune import CACHED_MODEL
from ..request import Request

READERS = {
    "public": "{} is public: anyone can read it.",
    "gated": "{} is public and gated: anyone can read its card, and any account that is let in its files.",
    "private": "{} is private: only its owner, or the members of its organization, can read it.",
    None: "{} is a folder: whoever can read that can read the release.",
}
UNKNOWN = "not known to be public"


def readers_of(destination: Destination) -> str:
    return READERS[destination.visibility].format(destination.address)


def is_open(destination: Destination) -> bool:
    """A gate usually lets every account in, so a gated repository is an open one."""
    return destination.visibility in ("public", "gated")


def require_consent(destination: Destination, request: Request, *, gated_too: bool = True) -> None:
    """A gated or private model goes to an open repository only if the user said so, of this very source."""
    table = request.recipe.destination
    if not is_open(destination):
        return
    if table.private:
        raise AccessError(
            f"{readers_of(destination)} A private destination was asked for.",
            "Make it private in its settings, or publish elsewhere.",
        )
    if table.allow_public:
        return
    for repo, restriction in _restrictions(request):
        if gated_too or restriction != "gated":
            consent = (
                "give the model a recipe of its own with destination.allow_public = true"
                if request.found.matched
                else "pass --allow-public"
            )
            raise UsageError(
                f"{repo} is {restriction}, and {destination.address} would be open to all.",
                f"Publish to a private repository (--private) or, if the licence allows it, {consent}.",
            )


def _restrictions(request: Request) -> Iterator[tuple[str, str]]:
    """Each repository that the release draws on or names, unless that is public."""
    for place in filter(None, (request.checkpoint.place, request.checkpoint.beside)):
        yield from ((repo, visibility) for repo, visibility in _repositories(place) if visibility != "public")
    if isinstance(request.draft, Request):
        yield from _restrictions(request.draft)
    elif request.draft:
        yield from (found for found in _repositories(request.draft.files) if found[1] != "public")
    if not request.checkpoint.base:
        return
    # The card names any base, but the files hold its weights only if an adapter is merged into them.
    harmless = ("public",) if isinstance(request.checkpoint.files, AdaptedFiles) else ("public", "gated")
    for repo, visibility in _repositories(request.checkpoint.base.files, request.checkpoint.base.repo):
        if visibility not in harmless:
            yield repo, visibility


def _repositories(files: SourceFiles, named: str | None = None) -> Iterator[tuple[str, str]]:
    """A folder in the Hub's cache, or one whose files link into it, is that repository by another path."""
    if isinstance(files, HubFiles):
        yield files.label, files.visibility
        return
    assert isinstance(files, FolderFiles)
    repos = {named} if named else set()
    for name in files.sizes:
        path = files.folder / name
        targets = [path, path.resolve(), *([path.readlink()] if path.is_symlink() else [])]
        repos |= {f"{found[1]}/{found[2]}" for each in targets if (found := CACHED_MODEL.search(str(each)))}
    for repo in sorted(repos):
        try:
            yield repo, visibility_of(repo)
        except AccessError:  # To anyone without its token, a private repository looks like a missing one.
            yield repo, UNKNOWN

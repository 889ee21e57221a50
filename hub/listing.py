"""Listing an owner's models, page by page."""

from fnmatch import fnmatchcase

from .client import explained, hub_api


def matching_models(author: str, pattern: str) -> list[str]:
    """Ids whose name matches a shell-style pattern in any letter case. GGUF repositories are no sources."""
    return [
        repo
        for repo, is_gguf in _models(author).items()
        if not is_gguf and fnmatchcase(repo.partition("/")[2].lower(), pattern.lower())
    ]


def gguf_repositories(owner: str) -> list[str]:
    return [repo for repo, is_gguf in _models(owner).items() if is_gguf]


def _models(author: str) -> dict[str, bool]:
    # The client follows the pages, and waits out rate limits on each.
    with explained(author):
        models = sorted(hub_api().list_models(author=author), key=lambda model: model.id)
    return {m.id: "gguf" in (m.tags or ()) or m.id.lower().endswith("gguf") for m in models}

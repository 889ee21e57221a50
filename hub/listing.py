"""Listing an owner's models, page by page."""

from fnmatch import fnmatchcase

from huggingface_hub import ModelInfo

from .client import explained, hub_api


def matching_models(author: str, pattern: str, *, with_private: bool) -> list[str]:
    """Ids whose name matches a shell-style pattern in any letter case.

    GGUF repositories match only a pattern that says GGUF.
    """
    return [
        model.id
        for model in _models(author)
        if fnmatchcase(model.id.partition("/")[2].lower(), pattern.lower())
        and (with_private or not model.private)
        and (
            "gguf" in pattern.lower()
            or not ("gguf" in (model.tags or ()) or model.id.lower().endswith("gguf"))
        )
    ]


def gguf_repositories(owner: str) -> list[str]:
    return [model.id for model in _models(owner, tag="gguf")]


def _models(author: str, tag: str | None = None) -> list[ModelInfo]:
    # The client follows the pages, and waits out rate limits on each.
    with explained(author):
        return sorted(hub_api().list_models(author=author, filter=tag), key=lambda model: model.id)

"""The source's licence and notice files, which go with every release."""

import re
from dataclasses import replace
from urllib.parse import unquote, urljoin, urlsplit

from ...convert.checkpoint.adapter import AdaptedFiles
from ...core.documents import MAX_DOCUMENT_BYTES
from ...core.overlay import Place
from ...core.source import SourceFiles
from ...formats.source_card import README, SourceCard
from ..source import Source

LEGAL_FILE = re.compile(
    r"(?i)([\w -]*[-_ ])?(licen[cs]e|notice|copying|use_policy)s?([-_ ][\w.-]*)?(\.(txt|md|rst|pdf|html))?"
)
NOT_TEXT = (".py", ".json", ".safetensors", ".bin", ".gguf")
TEXT = (".txt", ".md", ".rst", ".pdf")


def licence_files(source: Source) -> dict[str, Place]:
    """By the name in a release. An adapter's own keep their names, and its base's then get a prefix."""
    files = source.files
    if not isinstance(files, AdaptedFiles):
        return _legal_files(files, source.card.license_link)
    found = _legal_files(files.adapter, source.card.license_link)
    for name, place in _legal_files(files.base, source.card.license_link).items():
        found[f"BASE_MODEL_{name}" if name in found else name] = place
    return found


def _legal_files(files: SourceFiles, link: str | None) -> dict[str, Place]:
    linked = unquote(link or "").removeprefix("./")
    return {
        name: (files, name)
        for name in files.sizes
        if (LEGAL_FILE.fullmatch(name) or (name == linked and name.lower().endswith(TEXT)))
        and files.sizes[name] <= MAX_DOCUMENT_BYTES
        and "/" not in name
        and name != README
        and not name.startswith(".")
        and not name.endswith(NOT_TEXT)
    }


def with_live_link(source: Source) -> SourceCard:
    """A relative `license_link` must lead to a file that is published. Else it leads to the source's."""
    card, link = source.card, source.card.license_link
    if not link or urlsplit(link).scheme or source.recipe.card.license_link:
        return card
    if unquote(link).removeprefix("./") in licence_files(source):
        return card
    if not source.origin.commit:
        return replace(card, license_link=None)
    at_source = f"https://huggingface.co/{source.origin.id}/blob/{source.origin.commit}/"
    return replace(card, license_link=urljoin(at_source, link))

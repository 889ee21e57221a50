"""The source's licence and notice files, which go with every release."""

import re
from dataclasses import replace
from pathlib import PurePosixPath
from urllib.parse import unquote, urljoin, urlsplit

from ...core.documents import MAX_DOCUMENT_BYTES
from ...core.errors import UsageError
from ...core.overlay import AdaptedFiles, Place
from ...core.source import SourceFiles
from ...formats.source_card import README, SourceCard
from ..request import Request

# A licence's name is one of these words, with no others than those below it.
LEGAL_WORDS = re.compile("licen[cs]es?|notices?|copying|copyright|policy")
QUALIFIERS = re.compile(
    "model|models|weights|code|data|base|third|party|thirdparty|acceptable|use|usage|prohibited|community|open"
    r"|research|agreement|and|apache|mit|bsd|l?gpl|agpl|lesser|mpl|cc|by|sa|nc|nd|(open)?rail|en|zh|v?\d"
)
TEXT = (".txt", ".md", ".rst", ".pdf", ".html")


def licence_files(request: Request) -> dict[str, Place]:
    """By the name in a release. An adapter's own keep their names, and its base's then get a prefix."""
    found: dict[str, Place] = {}
    for files in _origins(request):
        for name in files.sizes:
            if _is_licence(request, files, name):
                found[f"BASE_MODEL_{name}" if name in found else name] = (files, name)
    if isinstance(request.draft, Request):
        found |= {f"DRAFT_{name}": place for name, place in licence_files(request.draft).items()}
    for name in request.recipe.card.license_files:
        if name not in found:
            raise UsageError(
                f"card.license_files names {name}, which is not a text file at the top of the source.",
                "Check its spelling.",
            )
    return found


def unpublished_lookalikes(request: Request) -> list[str]:
    """Files that may be licences by their names, and are not known to be."""
    return [
        name
        for files in _origins(request)
        for name in files.sizes
        if re.search("licen[cs]e|notice", name.lower())
        and _is_text(files, name)
        and not _is_licence(request, files, name)
    ]


def _origins(request: Request) -> list[SourceFiles]:
    files = request.checkpoint.files
    if isinstance(files, AdaptedFiles):
        return [files.adapter, files.base]
    return [files]


def _is_licence(request: Request, files: SourceFiles, name: str) -> bool:
    if not _is_text(files, name):
        return False
    linked = unquote(request.card.license_link or "").removeprefix("./")
    if name == linked or name in request.recipe.card.license_files:
        return True
    words = re.split("[-_ .]+", _without_suffix(name).lower())
    others = [word for word in words if not LEGAL_WORDS.fullmatch(word)]
    is_policy = words[-1] == "policy"
    if is_policy and not {"use", "usage"} & {*words}:
        return False
    # The licence's own id may stand there too, as in LICENSE-llama3.2.
    own = re.split("[-_ .,]+", f"{request.card.license} {request.card.license_name}".lower())
    return len(others) < len(words) and all(QUALIFIERS.fullmatch(word) or word in own for word in others)


def _is_text(files: SourceFiles, name: str) -> bool:
    """What follows the dot in COPYING.LESSER or LICENSE-2.0 is no suffix."""
    if "/" in name or name.startswith(".") or name == README or files.sizes[name] > MAX_DOCUMENT_BYTES:
        return False
    suffix = PurePosixPath(name).suffix.lower()
    return suffix in ("", *TEXT) or bool(re.fullmatch(r"\.(\d|lesser|apache|mit|bsd)", suffix))


def _without_suffix(name: str) -> str:
    return name.rpartition(".")[0] if name.lower().endswith(TEXT) else name


def with_live_link(request: Request) -> SourceCard:
    """A relative `license_link` must lead to a file that is published. Else it leads to the source's."""
    card, link = request.card, request.card.license_link
    if not link or urlsplit(link).scheme or request.recipe.card.license_link:
        return card
    if unquote(link).removeprefix("./") in licence_files(request):
        return card
    if not request.checkpoint.origin.commit:
        return replace(card, license_link=None)
    at_source = (
        f"https://huggingface.co/{request.checkpoint.origin.id}/blob/{request.checkpoint.origin.commit}/"
    )
    return replace(card, license_link=urljoin(at_source, link))

"""Which GGUF file of a folder or a repository is the source, and which files beside it come along."""

import re
from collections.abc import Iterator
from pathlib import PurePosixPath

from ..core.errors import SourceError, UsageError
from ..core.source import SourceFiles
from ..formats.file_names import (
    SIDECAR_WORDS,
    draft_kind,
    group_shards,
    is_model_file,
    quant_tag,
    without_quant,
)
from ..formats.gguf_set import GgufSet, set_of
from ..hub.files import HubFiles

PROJECTOR = "mmproj"
OF_A_CHECKPOINT = re.compile(r".*\.(safetensors|bin|pth?)|tokenizer\.(json|model)|vocab\.(json|txt)")
# Best first. A draft gains nothing from more than 8 bits.
SOURCE_QUANTS = ("BF16", "F16", "F32", "Q8_0")
PROJECTOR_QUANTS = ("F16", "BF16", "F32", "Q8_0")
DRAFT_QUANTS = ("Q8_0", "BF16", "F16", "F32")


def find_gguf(place: SourceFiles, named: str | None) -> GgufSet | None:
    """The `named` file, or else the most exact one of a place that holds GGUF files and no checkpoint."""
    name = named or _most_exact(place)
    if not name:
        return None
    gguf = set_of(place, name)
    gguf.require_whole()
    return gguf


def _most_exact(place: SourceFiles) -> str | None:
    models = [names[0] for names in group_shards(filter(_is_model, place.sizes))]
    if not models or any(map(OF_A_CHECKPOINT.fullmatch, place.sizes)):
        return None
    exact = [name for name in models if quant_tag(name) in SOURCE_QUANTS] or models
    is_one_model = len({without_quant(PurePosixPath(name).name) for name in exact}) == 1
    if len(exact) > 1 and not (is_one_model and quant_tag(exact[0]) in SOURCE_QUANTS):
        raise UsageError(
            f"{place.label} holds several GGUF files, and no checkpoint: {', '.join(exact):.600}.",
            "Name the one to start from.",
        )
    return _preferred(exact, SOURCE_QUANTS)


def _is_model(name: str) -> bool:
    return is_model_file(name) and not draft_kind(name)


def _preferred(names: list[str], quants: tuple[str, ...]) -> str:
    return next((name for quant in quants for name in names if quant_tag(name) == quant), names[0])


def require_model(gguf: GgufSet) -> None:
    if not gguf.is_model or not gguf.header.tensors:
        raise SourceError(
            f"{gguf.file_name} is no whole model, but a projector, a draft, an adapter or the like.",
            "Name the model's own file. A projector and drafts beside it come along.",
        )


def companions_of(gguf: GgufSet, projector_type: str | None) -> dict[str, GgufSet]:
    """One projector, and one draft of each kind, by `PROJECTOR` or that kind."""
    by_kind: dict[str, list[str]] = {}
    for kind, name in _beside(gguf):
        by_kind.setdefault(kind, []).append(name)
    found = {}
    for kind, names in by_kind.items():
        wanted = projector_type if kind == PROJECTOR else None
        if wanted and wanted not in map(quant_tag, names):
            raise UsageError(
                f"The source has no projector in {wanted}, only {', '.join(names)}.",
                "Take projector out of the recipe. That of a GGUF source is copied as it is.",
            )
        quants = (wanted,) if wanted else PROJECTOR_QUANTS if kind == PROJECTOR else DRAFT_QUANTS
        found[kind] = set_of(gguf.files, _preferred(names, quants))
    return found


def left_beside(gguf: GgufSet) -> dict[str, str]:
    """By kind, a projector or a draft that is named after another model, and so may or may not be its own."""
    return {kind: name for kind, name in _named_as_companions(gguf) if not _is_its_own(gguf, name)}


def _beside(gguf: GgufSet) -> Iterator[tuple[str, str]]:
    for kind, name in _named_as_companions(gguf):
        if _is_its_own(gguf, name) and (kind == PROJECTOR or set_of(gguf.files, name).is_draft):
            yield kind, name


def _named_as_companions(gguf: GgufSet) -> Iterator[tuple[str, str]]:
    own = PurePosixPath(gguf.names[0])
    for first, *_ in group_shards(name for name in gguf.files.sizes if name.endswith(".gguf")):
        path = PurePosixPath(first)
        kind = PROJECTOR if PROJECTOR in path.name else draft_kind(path.name)
        is_a_quant_of_it = without_quant(path.name) == without_quant(own.name)
        if kind and path.parent in own.parents and not is_a_quant_of_it:
            yield kind, first


def _is_its_own(gguf: GgufSet, name: str) -> bool:
    """A repository is about one model. In a folder of downloads, a name must not say that it is another's."""
    model = _letters(without_quant(SIDECAR_WORDS.sub("", name).replace("-draft.", ".")))
    return isinstance(gguf.files, HubFiles) or model in ("", "model", _letters(without_quant(gguf.file_name)))


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()

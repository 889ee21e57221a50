"""What goes with the GGUF files: the card, the reports, the licence, Ollama's files and the manifest."""

import hashlib
from collections.abc import Collection, Mapping
from dataclasses import replace

from ...core import events
from ...core.documents import read_user_text
from ...core.errors import UsageError
from ...formats.findings import ollama_obstacle
from ...formats.manifest import MANIFEST, FileEntry, Manifest, encode_record
from ...formats.ollama import MODELFILE
from ...formats.source_card import README, SEEING_TASKS, VISION_TAG
from ...formats.tensor_type_file import encode_tensor_types
from ...hub.card import front_matter, render_card
from ...hub.card_layout import Layout
from ...hub.client import front_matter_faults
from ...hub.destination import Destination
from ...hub.marked_block import with_block
from ...hub.plot import PLOT, plot_quality
from ...hub.report_page import render_report
from ..request import Request
from .artifact import DOCUMENT
from .contents import REPORT_HTML, REPORT_JSON, TYPES_SUFFIX, admit
from .destinations import require_ownership
from .inputs import card_input
from .licences import licence_files, unpublished_lookalikes, with_live_link
from .stored import Release

TASKS = {"causal": "text-generation", "embedding": "feature-extraction", "reranker": "text-ranking"}
DOCUMENTS = (MANIFEST, REPORT_JSON, REPORT_HTML, PLOT)


def card_layout(request: Request) -> Layout | None:
    path = request.recipe.card.layout
    return Layout(read_user_text(path), path.name) if path else None


def check_front_matter(request: Request, place: Destination, old: Release | None) -> None:
    """Before the build, since the Hub would refuse it only after the uploads."""
    if not request.card.license:
        source = request.checkpoint.origin.id
        events.warn(f"{source} names no licence, so the card has none. Set card.license in the recipe.")
    for name in unpublished_lookalikes(request):
        events.note(
            f"{name} is not published. If it is a licence, name it in the recipe's card.license_files."
        )
    if not place.repo or is_theirs(place, old, README):
        return
    faults = front_matter_faults(place.repo, front_matter(with_live_link(request)))
    if faults:
        raise UsageError(
            f"The Hub would refuse the card: {' '.join(faults):.600}",
            "Set that key in the recipe's [card] table. For a licence that the Hub does not list, set "
            'license = "other" and a license_name.',
        )


def stage_documents(
    request: Request, place: Destination, old: Release | None, manifest: Manifest
) -> Manifest:
    """Returns the manifest as it was staged, with the documents that ggufpress owns there."""
    documents = make_documents(request, place, old, manifest)
    admit(document_entries(documents), request)
    owned = {
        name: data for name, data in documents.items() if name != README or not is_theirs(place, old, name)
    }
    files = _with_documents(manifest, owned).files
    require_ownership(place, {MANIFEST, *(entry.name for entry in files)} - {README}, request)
    manifest = manifest.model_copy(update={"files": files, "card": card_input(request, place.repo)})
    for name, data in {**documents, MANIFEST: encode_record(manifest)}.items():
        place.stage_bytes(name, data)
    return manifest


def make_documents(
    request: Request, place: Destination, old: Release | None, manifest: Manifest
) -> dict[str, bytes]:
    """All but the manifest itself. In a README that somebody else wrote, only our block is new."""
    documents = _reports(manifest) | _licences(request, place, old)
    documents |= _ollama_files(manifest, place, old)
    for quant in manifest.fitted:
        documents[f"{request.stem}-{quant}{TYPES_SUFFIX}"] = encode_tensor_types(manifest.fitted[quant])
    described = with_live_link(request)
    is_blind = request.checkpoint.sees or described.pipeline_tag in SEEING_TASKS
    if is_blind and not manifest.with_role("projector"):
        described = described.without_claims(VISION_TAG, "text-generation")
    described = replace(described, pipeline_tag=described.pipeline_tag or _task_of(manifest))
    card = render_card(
        _with_documents(manifest, documents),
        described,
        request.recipe.card.text,
        place.repo,
        layout=card_layout(request),
        licences=[*licence_files(request)],
        left_out=_left_out(request, manifest),
    )
    if place.files and is_theirs(place, old, README):
        documents[README] = with_block(place.files.read(README), card.body)
    else:
        documents[README] = card.front_matter.encode() + with_block(b"", card.body)
    return documents


def _task_of(manifest: Manifest) -> str | None:
    """The Hub infers the task of a checkpoint whose card names none, and has nothing to infer ours from."""
    if manifest.with_role("projector"):
        return "audio-text-to-text" if manifest.takes_sound else "image-text-to-text"
    return TASKS.get(manifest.kind)


def document_entries(documents: Mapping[str, bytes]) -> list[FileEntry]:
    return [
        DOCUMENT.entry(name, len(data), hashlib.sha256(data).hexdigest()) for name, data in documents.items()
    ]


def obsolete_files(place: Destination, old: Release | None, staying: Collection[str]) -> set[str]:
    """The files of the old release that the new one lacks. One that somebody changed is no longer ours."""
    if not old:
        return set()
    names = {entry.name for entry in old.manifest.files} & old.files.sizes.keys()
    return {name for name in names - {*staying, README} if not is_theirs(place, old, name)}


def _left_out(request: Request, manifest: Manifest) -> list[str]:
    sentences = list(manifest.guide.left_out if manifest.guide else ())
    if manifest.with_role("model") and request.checkpoint.sees and not manifest.with_role("projector"):
        sentences.insert(0, "These files are for text alone: the model's vision projector was left out.")
    return sentences


def _reports(manifest: Manifest) -> dict[str, bytes]:
    if not manifest.report:
        return {}
    documents = {
        REPORT_JSON: encode_record(manifest.report),
        REPORT_HTML: render_report(manifest.report).encode(),
    }
    plot = plot_quality(manifest.report)
    if plot:
        documents[PLOT] = plot.encode()
    return documents


def _with_documents(manifest: Manifest, documents: Mapping[str, bytes]) -> Manifest:
    return manifest.model_copy(update={"files": (*manifest.files, *document_entries(documents))})


def _ollama_files(manifest: Manifest, place: Destination, old: Release | None) -> dict[str, bytes]:
    """One that somebody wrote or edited stays as it is."""
    entries = manifest.of_quant(manifest.suggested_quant or "")
    if not manifest.ollama or len(entries) != 1 or (manifest.report and ollama_obstacle(manifest.report)):
        return {}
    projectors = [] if manifest.takes_sound else manifest.with_role("projector")  # Ollama takes no audio.
    names = [entry.name for entry in (*entries, *projectors)]
    files = {MODELFILE: manifest.ollama.modelfile(*names)}
    files |= manifest.ollama.hub_files() if place.repo else {}
    for name in [name for name in files if is_theirs(place, old, name)]:
        events.note(f"{name} in {place.address} is yours, so it stays. It was not checked.")
        del files[name]
    return {name: text.encode() for name, text in files.items()}


def is_theirs(destination: Destination, old: Release | None, name: str) -> bool:
    """Whether the file is there, and not exactly as ggufpress wrote it."""
    if not destination.files or name not in destination.files.sizes:
        return False
    ours = [entry for entry in old.manifest.files if entry.name == name] if old else []
    return not (old and ours and not old.damage(ours))


def _licences(request: Request, place: Destination, old: Release | None) -> dict[str, bytes]:
    """A file of that name that the publisher put there stays."""
    found = licence_files(request).items()
    return {name: files.read(there) for name, (files, there) in found if not is_theirs(place, old, name)}

"""Stages: stage the files that have passed, add the documents, and make all of it visible at once."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from ...core import events
from ...formats.file_names import resolve_tag
from ...formats.manifest import MANIFEST, FileEntry, Hashes, Manifest, Verdict, encode_record
from ...formats.mapped import MappedModel
from ...formats.ollama import MODELFILE, OLLAMA_FILES
from ...formats.report import Report
from ...formats.runtime_names import PIN
from ...formats.source_card import README
from ...formats.tensor_type_file import encode_tensor_types
from ...hub.card import render_card
from ...hub.destination import Destination
from ...hub.marked_block import with_block
from ...hub.plot import PLOT, plot_quality
from ...hub.report_page import render_report
from ...validate.gate import require_publishable
from ..release.artifact import DOCUMENT, VOCABULARY
from ..release.destinations import require_ownership
from ..release.inputs import STAGES, card_input, projector_attempt, verdict_inputs
from ..release.reuse import derivations
from ..release.stored import Release, join, select
from ..source import Source
from .find_work import Update, Work
from .plan import Plan

REPORT_JSON, REPORT_HTML = "report.json", "report.html"
DOCUMENTS = (MANIFEST, REPORT_JSON, REPORT_HTML, PLOT)
TOOLS = ("ggufpress", "tokenizers", "transformers")


@dataclass(frozen=True)
class Committed:
    """`url` is where the release can be seen. It is None, with no `reasons`, if nothing was stale."""

    manifest: Manifest
    url: str | None = None
    reasons: tuple[str, ...] = ()


def stage(work: Work, files: Mapping[Path, FileEntry]) -> tuple[FileEntry, ...]:
    """Nobody sees these files until the commit. Scratch files are gone afterwards, which frees the disk."""
    for path, entry in files.items():
        work.updates[0].place.stage(entry.name, path, entry.sha256, spent=path.parent == work.scratch)
    return tuple(files.values())


def make_manifest(
    work: Work, plan: Plan, model: MappedModel | None, entries: Sequence[FileEntry], report: Report
) -> Manifest:
    source = work.source
    if work.gated:
        inputs = {artifact.label: verdict_inputs(source, artifact) for artifact in work.artifacts}
        entries = [_with_verdict(entry, report, inputs.get(entry.quant or "", {})) for entry in entries]
    tools = {tool: version(tool) for tool in TOOLS}
    if (runtime := source.runtimes[0]).place == PIN:
        tools["llama-cpp-python"] = version("llama-cpp-python")
    else:
        tools["llama.cpp"] = runtime.name
    if source.script:
        tools["convert_hf_to_gguf.py"] = source.script.version
    return Manifest(
        name=source.name,
        kind=model.kind if model else "vocab",
        source=source.origin,
        tools=tools,
        stages=STAGES,
        files=tuple(entries),
        derivations=derivations(model),
        report=report if work.gated else None,
        ollama=plan.ollama,
        fitted=plan.fitted,
    )


def commit(work: Work, made: Manifest | None) -> Committed:
    """`made` lists the files that this run staged. The result is that of the last place."""
    source, build, publication = work.source, work.build, work.publication
    if build:
        built = _commit(source, build, made)
        if built.url:
            labels = ["The vocabulary" if q == VOCABULARY.label else q for q in built.manifest.quants]
            events.note(f"{', '.join(labels)} {'is' if len(labels) == 1 else 'are'} in {built.url}.")
        if not publication:
            return built
        made = select(built.manifest, [artifact.label for artifact in publication.stale.redo])
        require_publishable(made.report.checks if made.report else ())
        require_ownership(publication.place, [entry.name for entry in made.files], source)
        for entry in made.files:
            publication.place.stage(entry.name, source.out / entry.name, entry.sha256)
    assert publication
    published = _commit(source, publication, made, publishing=True)
    if url := published.url:
        events.note(f"Published: {url}" if publication.place.repo else f"Published to the folder {url}.")
    return published


def _with_verdict(entry: FileEntry, report: Report, inputs: Hashes) -> FileEntry:
    own = [check for check in report.checks if not check.files or entry.name in check.files]
    verdict = Verdict(
        passed=all(check.status != "failed" for check in own),
        sha256=entry.sha256,
        inputs=inputs,
        lacked=tuple(sorted({check.needs for check in own if check.needs})),
    )
    return entry.model_copy(update={"verdict": verdict})


def _commit(source: Source, update: Update, made: Manifest | None, *, publishing: bool = False) -> Committed:
    place, old = update.place, update.old
    if old and not update.stale.reasons:
        return Committed(old.manifest)
    manifest = join(made, update.kept) if made else update.kept
    assert manifest
    if publishing:
        assert manifest.report
        require_publishable(manifest.report.checks)
    if not publishing:
        for quant, original in manifest.repeated_quants.items():
            events.warn(f"{quant} comes out with the same tensors as {original}. Leave one of them out.")
    names = _stage_documents(source, update, manifest)
    obsolete: set[str] = set()
    if old:
        obsolete = ({entry.name for entry in old.manifest.files} & old.files.sizes.keys()) - names - {README}
        obsolete -= {name for name in OLLAMA_FILES if _is_theirs(place, old, name)}
    _warn_of_shadowed_tags(manifest, place, obsolete)
    at = f" at {manifest.source.commit[:12]}" if manifest.source.commit else ""
    url = place.commit(f"Publish {', '.join(manifest.quants)} of {manifest.source.id}{at}", obsolete)
    return Committed(manifest, url, update.stale.reasons)


def _stage_documents(source: Source, update: Update, manifest: Manifest) -> set[str]:
    """Returns the names of all that the place's manifest will list."""
    place, documents = update.place, _reports(manifest)
    documents |= _ollama_files(manifest, update)
    for quant, types in manifest.fitted.items():
        documents[f"{source.stem}-{quant}.types.txt"] = encode_tensor_types(types)
    card = render_card(_with_documents(manifest, documents), source.card, source.recipe.card.text, place.repo)
    if place.files and _is_theirs(place, update.old, README):
        place.stage_bytes(README, with_block(place.files.read(README), card.body))
    else:
        documents[README] = card.front_matter.encode() + with_block(b"", card.body)
    files = _with_documents(manifest, documents).files
    names = {entry.name for entry in files}
    require_ownership(place, {MANIFEST, *names} - {README}, source)
    left_out = projector_attempt(source) if source.projector_failed else manifest.projector_left_out
    manifest = manifest.model_copy(
        update={"files": files, "card": card_input(source, place.repo), "projector_left_out": left_out}
    )
    for name, data in {**documents, MANIFEST: encode_record(manifest)}.items():
        place.stage_bytes(name, data)
    return names


def _reports(manifest: Manifest) -> dict[str, bytes]:
    if not manifest.report:
        return {}
    documents = {
        REPORT_JSON: encode_record(manifest.report),
        REPORT_HTML: render_report(manifest.report).encode(),
    }
    if plot := plot_quality(manifest.report):
        documents[PLOT] = plot.encode()
    return documents


def _with_documents(manifest: Manifest, documents: Mapping[str, bytes]) -> Manifest:
    entries = [
        DOCUMENT.entry(name, len(data), hashlib.sha256(data).hexdigest()) for name, data in documents.items()
    ]
    return manifest.model_copy(update={"files": (*manifest.files, *entries)})


def _ollama_files(manifest: Manifest, update: Update) -> dict[str, bytes]:
    """One that somebody wrote or edited stays as it is."""
    entries = manifest.of_quant(manifest.suggested_quant or "")
    if not manifest.ollama or len(entries) != 1:
        return {}
    files = {MODELFILE: manifest.ollama.modelfile(entries[0].name)}
    files |= manifest.ollama.hub_files() if update.place.repo else {}
    for name in [name for name in files if _is_theirs(update.place, update.old, name)]:
        events.note(f"{name} in {update.place.address} is yours, so it stays. It was not checked.")
        del files[name]
    return {name: text.encode() for name, text in files.items()}


def _is_theirs(destination: Destination, old: Release | None, name: str) -> bool:
    """Whether the file is there, and not exactly as ggufpress wrote it."""
    if not destination.files or name not in destination.files.sizes:
        return False
    ours = [entry for entry in old.manifest.files if entry.name == name] if old else []
    return not (old and ours and not old.damage(ours))


def _warn_of_shadowed_tags(manifest: Manifest, destination: Destination, obsolete: set[str]) -> None:
    if not destination.repo or not destination.files:
        return
    names = {*destination.files.sizes, *(entry.name for entry in manifest.files)} - obsolete
    for quant in manifest.quants:
        meant = manifest.of_quant(quant)[0]
        if meant.role == "model" and (found := resolve_tag(names, quant)) != meant.name:
            events.warn(
                f"`-hf {destination.repo}:{quant}` will get {found}, not {meant.name}. Rename or remove it."
            )

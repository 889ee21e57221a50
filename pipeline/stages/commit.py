"""Stages: stage the files that have passed, add the documents, and make all of it visible at once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from ...core import events
from ...formats.file_names import resolve_tag
from ...formats.manifest import FileEntry, Hashes, Manifest, Verdict
from ...formats.mapped import MappedModel
from ...formats.ollama import OLLAMA_FILES
from ...formats.report import Report
from ...formats.runtime_names import PIN
from ...formats.source_card import README
from ...hub.destination import Destination
from ...validate.gate import require_publishable
from ..release.destinations import require_ownership
from ..release.documents import is_theirs, stage_documents
from ..release.guide import user_guide
from ..release.inputs import STAGES, verdict_inputs
from ..release.left_behind import warn_of_left_behind
from ..release.licences import licence_files
from ..release.reuse import derivations
from ..release.stored import join, select
from ..source import Source
from .find_work import Update, Work
from .plan import Plan

TOOLS = ("ggufpress", "tokenizers", "transformers")


@dataclass(frozen=True)
class Committed:
    """`url` is where the release can be seen. It is None, with no `reasons`, if nothing was stale.

    `new_notes` are those of the report that the place's earlier release did not have.
    """

    manifest: Manifest
    address: str
    url: str | None = None
    reasons: tuple[str, ...] = ()
    new_notes: tuple[str, ...] = ()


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
        report=report.model_copy(update={"changed_chats": plan.subject.changed_chats})
        if work.gated
        else None,
        guide=user_guide(source, plan.subject, model) if model else None,
        ollama=plan.ollama,
        fitted=plan.fitted,
    )


def commit(work: Work, made: Manifest | None) -> Committed:
    """`made` lists the files that this run staged. The result is that of the last place."""
    source, build, publication = work.source, work.build, work.publication
    if build:
        built = _commit(source, build, made)
        if not publication:
            return built
        made = select(built.manifest, [artifact.label for artifact in publication.stale.redo])
        require_publishable(made.report.checks if made.report else ())
        require_ownership(publication.place, [entry.name for entry in made.files], source)
        for entry in made.files:
            publication.place.stage(entry.name, source.out / entry.name, entry.sha256)
    assert publication
    return _commit(source, publication, made, publishing=True)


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
        if publishing:
            warn_of_left_behind(place, (), old.manifest, source)
        return Committed(old.manifest, place.address)
    manifest = join(made, update.kept) if made else update.kept
    assert manifest
    if publishing:
        assert manifest.report
        require_publishable(manifest.report.checks)
    if not publishing:
        for quant, original in manifest.repeated_quants.items():
            events.warn(f"{quant} comes out with the same tensors as {original}. Leave one of them out.")
    names = stage_documents(source, place, old, manifest)
    obsolete: set[str] = set()
    if old:
        obsolete = ({entry.name for entry in old.manifest.files} & old.files.sizes.keys()) - names - {README}
        editable = {*OLLAMA_FILES, *licence_files(source)}
        obsolete -= {name for name in editable if is_theirs(place, old, name)}
    obsolete |= {*update.stale.delete} - names
    _warn_of_shadowed_tags(manifest, place, obsolete)
    if publishing:
        warn_of_left_behind(place, obsolete, manifest, source)
    at = f" at {manifest.source.commit[:12]}" if manifest.source.commit else ""
    url = place.commit(f"Publish {', '.join(manifest.quants)} of {manifest.source.id}{at}", obsolete)
    known_notes = old.manifest.report.notes if old and old.manifest.report else ()
    new_notes = tuple(
        note for note in (manifest.report.notes if manifest.report else ()) if note not in known_notes
    )
    return Committed(manifest, place.address, url, update.stale.reasons, new_notes)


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

"""Stage: add the documents to the staged files, and make all of it visible at once.

A build folder is committed first. What a destination lacks is then staged from there, and committed in turn.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from importlib.metadata import version

from ...core import events
from ...formats.file_names import resolve_tag
from ...formats.manifest import FileEntry, Hashes, Manifest, Verdict
from ...formats.report import Report
from ...formats.runtime_names import PIN
from ...hub.destination import Destination, StagedFilesGone
from ...validate.gate import require_publishable
from ..release.contents import admit, without_answers, without_corpus
from ..release.destinations import require_ownership
from ..release.documents import obsolete_files, stage_documents
from ..release.guide import user_guide
from ..release.inputs import STAGES, verdict_inputs
from ..release.left_behind import warn_of_left_behind
from ..release.readers import readers_of
from ..release.reuse import derivations
from ..release.stored import join, select
from ..request import Request
from .find_work import Update, Work
from .model import Model
from .plan import Plan
from .unfinished import forget_unfinished

TOOLS = ("ggufpress", "tokenizers", "transformers")


@dataclass(frozen=True)
class Committed:
    """`url` is where the release can be seen. It is None, with no `reasons`, if nothing was stale."""

    manifest: Manifest
    address: str
    url: str | None = None
    reasons: tuple[str, ...] = ()
    removed: tuple[str, ...] = ()
    readers: str = ""


def make_manifest(
    work: Work, model: Model, plan: Plan, staged: Sequence[FileEntry], report: Report
) -> Manifest:
    """Of the files that this run made."""
    request, mapped = work.request, model.mapped
    entries = sorted(staged, key=lambda entry: plan.names.index(entry.name))
    kept_report = None
    if work.gated:
        inputs = {artifact.label: verdict_inputs(request, artifact) for artifact in work.artifacts}
        entries = [_with_verdict(entry, report, inputs.get(entry.quant or "", {})) for entry in entries]
        with_chats = report.model_copy(update={"changed_chats": model.text.changed_chats})
        kept_report = without_corpus(with_chats, request)
    return Manifest(
        name=request.name,
        kind=mapped.kind if mapped else "vocab",
        source=request.checkpoint.origin,
        tools=_tool_versions(request),
        stages=STAGES,
        files=tuple(entries),
        derivations=derivations(mapped),
        report=kept_report,
        guide=user_guide(request, model.text, mapped, model.left_out) if mapped else None,
        ollama=model.ollama,
        fitted=plan.fitted,
    )


def commit(work: Work, made: Manifest | None) -> Committed:
    """`made` lists the files that this run staged. The result is that of the last place."""
    try:
        committed = _commit_each_place(work, made)
    except StagedFilesGone:
        forget_unfinished(work.request)  # Else the next run would count on those files again.
        raise
    if made:
        forget_unfinished(work.request)
    return committed


def _commit_each_place(work: Work, made: Manifest | None) -> Committed:
    request, build, publication = work.request, work.build, work.publication
    if build:
        built = _commit(request, build, made)
        if not publication:
            return built
        made = select(built.manifest, [artifact.label for artifact in publication.stale.redo])
        require_publishable(made.report.checks if made.report else ())
        require_ownership(publication.place, [entry.name for entry in made.files], request)
        admit(made.files, request)
        for entry in made.files:
            publication.place.stage(entry.name, request.out / entry.name, entry.sha256)
    assert publication
    return _commit(request, publication, made, publishing=True)


def _tool_versions(request: Request) -> dict[str, str]:
    tools = {tool: version(tool) for tool in TOOLS}
    runtime = request.runtimes[0]
    if runtime.place == PIN:
        tools["llama-cpp-python"] = version("llama-cpp-python")
    else:
        tools["llama.cpp"] = runtime.name
    if request.converter.script:
        tools["convert_hf_to_gguf.py"] = request.converter.script.version
    return tools


def _with_verdict(entry: FileEntry, report: Report, inputs: Hashes) -> FileEntry:
    own = [check for check in report.checks if not check.files or entry.name in check.files]
    verdict = Verdict(
        passed=all(check.status != "failed" for check in own),
        sha256=entry.sha256,
        inputs=inputs,
        lacked=tuple(sorted({check.needs for check in own if check.needs})),
    )
    return entry.model_copy(update={"verdict": verdict})


def _commit(
    request: Request, update: Update, made: Manifest | None, *, publishing: bool = False
) -> Committed:
    place, old = update.place, update.old
    if old and not update.stale.reasons:
        if publishing:
            warn_of_left_behind(place, (), old.manifest, request)
        return Committed(old.manifest, place.address, readers=readers_of(place))
    manifest = next_manifest(request, update, made, publishing=publishing)
    if publishing:
        assert manifest.report
        require_publishable(manifest.report.checks)
    else:
        for quant, original in manifest.repeated_quants.items():
            events.warn(f"{quant} comes out with the same tensors as {original}. Leave one of them out.")
    staged = stage_documents(request, place, old, manifest)
    obsolete = files_to_remove(update, [entry.name for entry in staged.files])
    _warn_of_shadowed_tags(manifest, place, obsolete)
    if publishing:
        warn_of_left_behind(place, obsolete, manifest, request)
    at = f" at {manifest.source.commit[:12]}" if manifest.source.commit else ""
    url = place.commit(f"Publish {', '.join(manifest.quants)} of {manifest.source.id}{at}", obsolete)
    _announce_removals(update, obsolete, proposed=publishing and request.options.pr)
    removed = tuple(sorted(obsolete))
    return Committed(manifest, place.address, url, update.stale.reasons, removed, readers_of(place))


def next_manifest(request: Request, update: Update, made: Manifest | None, *, publishing: bool) -> Manifest:
    """What the place will hold, but for its documents."""
    manifest = join(made, update.kept) if made else update.kept
    assert manifest
    origin = request.checkpoint.origin.model_copy(update={"commit": manifest.source.commit})
    changes = {
        "published": publishing or bool(update.old and update.old.manifest.published),
        "source": origin,
    }
    if publishing and manifest.report:
        return manifest.model_copy(update=changes | {"report": without_answers(manifest.report)})
    return manifest.model_copy(update=changes)


def files_to_remove(update: Update, staying: Collection[str]) -> set[str]:
    return obsolete_files(update.place, update.old, staying) | ({*update.stale.delete} - {*staying})


def _announce_removals(update: Update, names: Collection[str], *, proposed: bool) -> None:
    place = update.place
    for name in sorted(names):
        events.note(f"{'Proposed to remove' if proposed else 'Removed'} {name} from {place.address}.")
    withdrawn = [name for name in update.stale.withdraw if name in names]
    if withdrawn and place.repo:
        events.warn(
            f"The history of {place.repo} on the Hub still holds {', '.join(withdrawn)}. To erase it, squash "
            "the history with huggingface_hub's super_squash_history, or delete the repository."
        )


def _warn_of_shadowed_tags(manifest: Manifest, destination: Destination, obsolete: set[str]) -> None:
    if not destination.repo or not destination.files:
        return
    names = {*destination.files.sizes, *(entry.name for entry in manifest.files)} - obsolete
    for quant in manifest.quants:
        meant = manifest.of_quant(quant)[0]
        found = resolve_tag(names, quant)
        if meant.role == "model" and found != meant.name:
            events.warn(
                f"`-hf {destination.repo}:{quant}` will get {found}, not {meant.name}. Rename or remove it."
            )

"""What must be redone, and why. A manifest decides, so a machine with an empty disk decides alike."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ...core.errors import UsageError
from ...core.files import free_disk
from ...formats.manifest import Hashes
from ...formats.ollama import OLLAMA_FILES
from ...formats.report import Shortage
from ...formats.source_card import README
from ...validate.gate import is_installed
from ..request import Request
from .artifact import VOCABULARY, Artifact, wanted_artifacts
from .contents import barred_files
from .inputs import card_input, file_inputs, verdict_inputs
from .standing import is_other_source, require_same_source, settle, standing_artifacts
from .stored import Release

NOT_MADE = "not made yet"
HEADERS = "headers are rewritten"
CHANGES = {
    "weights": "the weights changed, so everything is redone",
    "tensors_stage": "this ggufpress makes other tensors, so they are redone",
    "script": "llama.cpp's script or the settings that it reads changed, so its tensors are redone",
    "calibration": "the calibration changed, so the importance matrix and its quants are redone",
    "calibration_format": "the calibration is read in another format, so its matrix and quants are redone",
    "imatrix_stage": "this ggufpress computes another importance matrix, so it and its quants are redone",
    "recipe.rounding": "the rounding changed, so the tensors are redone",
    "mix": "the mix's tensor types changed, so those tensors are redone",
    "draft": "the draft changed, so it is made again",
    "prediction_layers": "the prediction layers move to another file",
    "config": "the config changed, so headers and whatever it is folded into are redone",
    "template": f"the publisher's chat template changed, so {HEADERS}",
    "tokenizer": f"the tokenizer, template or stop ids changed, so {HEADERS}",
    "header_stage": f"this ggufpress writes other headers, so {HEADERS}",
    "metadata": f"the name, licence or other metadata changed, so {HEADERS}",
    "published_text": f"what is published of the calibration text changed, so {HEADERS}",
    "layout": "the split changed, so the same tensors go into other files",
    "gate_stage": "this ggufpress has another gate, so it runs again",
    "runtime": "the runtime's version changed, so the gate runs again",
    "gpu_layers": "quality is to be measured on another device, so the gate runs again",
    "thresholds": "the thresholds changed, so the gate runs again",
    "waivers": "the waivers changed, so the gate runs again",
    "probes": "the probes changed, so the gate runs again",
    "depth": "quality is to be measured on another number of tokens, so the gate runs again",
}

REPLACED = {
    "source_template": "chat template",
    "source_stops": "stop tokens",
    "source_sampling": "sampling defaults",
}


@dataclass(frozen=True)
class Staleness:
    """`redo` has a reason for each stale artifact, and `remove` the labels of those no longer wanted.

    `documents` has a reason if only the card or the reports are stale. `delete` names files of no manifest,
    and `withdraw` those of the manifest that a release may not hold. `current` artifacts stay as they are.
    """

    redo: Mapping[Artifact, str]
    remove: tuple[str, ...] = ()
    documents: str | None = None
    delete: tuple[str, ...] = ()
    withdraw: tuple[str, ...] = ()
    current: tuple[Artifact, ...] = ()

    @property
    def reasons(self) -> tuple[str, ...]:
        labels: dict[str, list[str]] = {}
        for artifact, reason in self.redo.items():
            labels.setdefault(reason, []).append(artifact.label)
        sentences = [f"{', '.join(names)}: {reason}" for reason, names in labels.items()]
        sentences += [f"{label}: no longer wanted, so it is removed" for label in self.remove]
        sentences += [f"{name}: it is deleted, as --remove asks" for name in self.delete]
        sentences += [f"{name}: a release may not hold it, so it is removed" for name in self.withdraw]
        return (*sentences, self.documents) if self.documents else tuple(sentences)


def assess_publication(release: Release | None, request: Request, place: str, repo: str | None) -> Staleness:
    """Unless it is pruned, a published quant stays part of the release, and is kept current."""
    asked = wanted_artifacts(request)
    if not release:
        return Staleness(dict.fromkeys(asked, NOT_MADE))
    require_same_source(release, request, place, "--to")
    wanted = _with_standing(asked, standing_artifacts(release, request, place))
    if is_other_source(release, request):
        return _of_other_source(release, [artifact for artifact in wanted if artifact != VOCABULARY])
    wanted = settle(release, request, wanted, place)
    for artifact in wanted[len(asked) :]:
        present = [e for e in release.manifest.of_quant(artifact.label) if e.name in release.files.sizes]
        damage = release.damage(present)
        if damage and not request.options.remake:
            raise UsageError(
                f"In {place}, {damage}, and this command does not name it.",
                f"To replace it, name {artifact.label} with --quant. To keep it, move it elsewhere.",
            )
    return _assess(release, request, wanted, judged=wanted, repo=repo)


def assess_build(
    release: Release | None, request: Request, to_publish: Sequence[Artifact], *, gated: bool
) -> Staleness:
    """Of the build folder, for the command's own quants or for those `to_publish`.

    The folder's other quants are kept current too, but pass the gate again only when they are asked for.
    """
    asked = tuple(to_publish) or wanted_artifacts(request)
    place = str(request.out)
    if not release:
        return Staleness(dict.fromkeys(asked, NOT_MADE))
    require_same_source(release, request, place, "--out")
    if is_other_source(release, request):
        stale = _of_other_source(release, asked)
    else:
        # A file that somebody deleted or replaced is no longer this folder's to keep.
        standing = standing_artifacts(release, request, place)
        whole = [each for each in standing if not release.damage(release.manifest.of_quant(each.label))]
        wanted = _with_standing(asked, whole)
        if VOCABULARY in asked and len(wanted) > 1:
            raise UsageError(
                f"The build folder holds {', '.join(each.label for each in wanted[1:])}, which a vocabulary "
                "alone would replace.",
                "Give --vocab-only another --out, or pass --prune.",
            )
        wanted = settle(release, request, wanted, place, insisted=to_publish)
        stale = _assess(release, request, wanted, judged=wanted[: len(asked)] if gated else (), repo=None)
    if release.manifest.published and (stale.redo or stale.remove or stale.documents):
        raise UsageError(
            f"{place} holds a published release, and is no build folder.",
            "Give --out another folder. To change that release, run `ggufpress publish` with --to.",
        )
    return stale


def _with_standing(asked: Sequence[Artifact], standing: Sequence[Artifact]) -> list[Artifact]:
    labels = {artifact.label for artifact in asked}
    return [*asked, *(artifact for artifact in standing if artifact.label not in labels)]


def _of_other_source(release: Release, wanted: Sequence[Artifact]) -> Staleness:
    labels = {artifact.label for artifact in wanted}
    return Staleness(
        dict.fromkeys(wanted, f"the source is no longer {release.manifest.source.id}"),
        tuple(label for label in release.manifest.quants if label not in labels),
    )


def _assess(
    release: Release,
    request: Request,
    wanted: Sequence[Artifact],
    *,
    judged: Sequence[Artifact],
    repo: str | None,
) -> Staleness:
    """What `release` needs in order to hold just the `wanted` artifacts, with verdicts on the `judged`."""
    redo, current = {}, []
    for artifact in wanted:
        reason = stale_file(release, request, artifact)
        if artifact == VOCABULARY and not request.options.vocab_only:
            # It cannot be made in one run with quants, so it stays only for as long as it is current.
            if not reason:
                current.append(artifact)
            continue
        if not reason and artifact in judged:
            reason = stale_verdict(release, request, artifact)
        if reason:
            redo[artifact] = reason
        else:
            current.append(artifact)
    companion = next((artifact for artifact in redo if artifact.is_companion), None)
    if companion and not any(artifact.mix for artifact in redo):
        beside = next(artifact for artifact in current if artifact.mix)
        current.remove(beside)
        redo[beside] = f"the {companion.role} is loaded beside it"
    labels = {artifact.label for artifact in (*redo, *current)}
    remove = tuple(label for label in release.manifest.quants if label not in labels)
    return Staleness(
        redo,
        remove,
        documents=None if redo or remove else _stale_documents(release, request, repo),
        withdraw=barred_files(release.manifest, request),
        current=tuple(current),
    )


def stale_file(release: Release, request: Request, artifact: Artifact) -> str | None:
    entries = release.manifest.of_quant(artifact.label)
    if not entries:
        return NOT_MADE
    old = entries[0].inputs
    new = file_inputs(request, artifact)
    change = _change(old, new)
    if change:
        moved = [
            what for name, what in REPLACED.items() if name in old.keys() & new and old[name] != new[name]
        ]
        if moved:
            return (
                f"{change}. The source changed its own {' and '.join(moved)}, which the recipe still replaces"
            )
        return change
    size = artifact.mix and artifact.mix.size
    if isinstance(size, int) and sum(entry.size for entry in entries) > size:
        return "it is larger than its size, so it is fitted again"
    matrix = release.manifest.with_role("imatrix") if artifact.uses_imatrix else ()
    damage = release.damage([*entries, *(entry for entry in matrix if entry.name.endswith(".gguf"))])
    return f"{damage}, so it is rebuilt" if damage else None


def stale_verdict(release: Release, request: Request, artifact: Artifact) -> str | None:
    for entry in release.manifest.of_quant(artifact.label):
        verdict = entry.verdict
        if not verdict or not verdict.passed or verdict.sha256 != entry.sha256 or not release.manifest.report:
            return "it has not passed the gate yet"
        wanted = dict(verdict_inputs(request, artifact))
        depth = verdict.inputs.get("depth", "")
        if not request.gate.sets_depth and depth.isdecimal() and int(depth) > request.gate.quality_tokens:
            wanted["depth"] = depth
        change = _change(verdict.inputs, wanted)
        if change:
            return change
        for dependency in filter(is_installed, verdict.lacked):
            return f"{dependency} is installed now, so a check that could not run does"
        for check in release.manifest.report.checks:
            is_its_own = not check.files or entry.name in check.files
            if is_its_own and check.shortage and _room(request, check.shortage) >= check.shortage.size:
                return f"there is {check.shortage.resource} now for {check.name}, so the gate runs again"
    return None


def _room(request: Request, shortage: Shortage) -> int:
    if shortage.resource == "memory":
        return request.gate.memory
    return request.options.max_disk or free_disk(request.out)


def _change(old: Hashes, new: Hashes) -> str | None:
    for name in (*CHANGES, *new, *old):
        if old.get(name) != new.get(name):
            is_key = name.startswith("recipe.")
            return CHANGES.get(
                name, f"{name.removeprefix('recipe.')} changed" if is_key else "its inputs changed"
            )
    return None


def _stale_documents(release: Release, request: Request, repo: str | None) -> str | None:
    if release.manifest.card != card_input(request, repo):
        return "what the card says of the model changed, so the card is rewritten"
    # People may edit the README and Ollama's files.
    edited = {README, *release.files.sizes.keys() & OLLAMA_FILES}
    ours = [entry for entry in release.manifest.with_role("document") if entry.name not in edited]
    damage = release.damage(ours) or (README not in release.files.sizes and f"{README} is missing")
    return f"{damage}, so it is rewritten" if damage else None

"""What must be redone, and why. Decided from a manifest alone, so that every machine decides alike."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ...core.errors import UsageError
from ...formats.manifest import Hashes
from ...formats.ollama import OLLAMA_FILES
from ...formats.source_card import README
from ...validate.gate import is_installed
from ..source import Source
from .artifact import PROJECTOR, Artifact, find_artifact, wanted_artifacts
from .inputs import card_input, file_inputs, projector_attempt, verdict_inputs
from .stored import Release

HEADERS = "headers are rewritten"
CHANGES = {
    "weights": "the weights changed, so everything is redone",
    "tensors_stage": "this ggufpress makes other tensors, so they are redone",
    "script": "llama.cpp's script or the settings that it reads changed, so its tensors are redone",
    "calibration": "the calibration changed, so the importance matrix and its quants are redone",
    "imatrix_stage": "this ggufpress computes another importance matrix, so it and its quants are redone",
    "mix": "the mix's tensor types changed, so those tensors are redone",
    "config": "the config changed, so headers and whatever it is folded into are redone",
    "template": f"the publisher's chat template changed, so {HEADERS}",
    "tokenizer": f"the tokenizer, template or stop ids changed, so {HEADERS}",
    "header_stage": f"this ggufpress writes other headers, so {HEADERS}",
    "metadata": f"the name, licence or other metadata changed, so {HEADERS}",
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

    `documents` has a reason if only the card or the reports are stale. `delete` names files of no manifest.
    """

    redo: Mapping[Artifact, str]
    remove: tuple[str, ...] = ()
    documents: str | None = None
    delete: tuple[str, ...] = ()

    @property
    def reasons(self) -> tuple[str, ...]:
        labels: dict[str, list[str]] = {}
        for artifact, reason in self.redo.items():
            labels.setdefault(reason, []).append(artifact.label)
        sentences = [f"{', '.join(names)}: {reason}" for reason, names in labels.items()]
        sentences += [f"{label}: no longer wanted, so it is removed" for label in self.remove]
        sentences += [f"{name}: it is deleted, as --remove asks" for name in self.delete]
        return (*sentences, self.documents) if self.documents else tuple(sentences)


def assess(
    release: Release | None, source: Source, wanted: Sequence[Artifact], *, gated: bool, repo: str | None
) -> Staleness:
    """What `release` needs in order to hold just the `wanted` artifacts."""
    if not release:
        return Staleness(dict.fromkeys(wanted, "not made yet"))
    left_out, attempt = release.manifest.projector_left_out, None
    if PROJECTOR in wanted or source.projector_failed:
        attempt = projector_attempt(source)
    if left_out and left_out == attempt:
        wanted = [artifact for artifact in wanted if artifact != PROJECTOR]
    redo = {}
    for artifact in wanted:
        reason = stale_file(release, source, artifact) or (gated and stale_verdict(release, source, artifact))
        if reason:
            redo[artifact] = reason
    if list(redo) == [PROJECTOR]:
        redo[wanted[0]] = "the projector is loaded beside it"
    labels = [artifact.label for artifact in wanted]
    remove = tuple(label for label in release.manifest.quants if label not in labels)
    if redo or remove:
        return Staleness(redo, remove)
    if source.projector_failed and left_out != attempt:
        return Staleness({}, documents="the projector is left out, which the manifest records")
    return Staleness({}, documents=_stale_documents(release, source, repo))


def assess_publication(release: Release | None, source: Source, repo: str | None) -> Staleness:
    """Unless it is pruned, a published quant stays part of the release, and is kept current."""
    earlier = release.manifest.source.id if release else source.origin.id
    is_other = earlier.lower() != source.origin.id.lower()
    if is_other and not source.options.replace_source:
        raise UsageError(
            f"The destination holds a release of {earlier}, not of {source.origin.id}.",
            "Publish elsewhere, or replace that release with `ggufpress publish --replace-source`.",
        )
    labels = release.manifest.quants if release and not source.options.prune else ()
    published = {label: find_artifact(source, label) for label in labels}
    if undefined := [label for label, artifact in published.items() if not artifact]:
        raise UsageError(
            f"The destination holds {', '.join(undefined)}, which the recipe does not define.",
            "Put the mix back in the recipe, or pass --prune to remove it.",
        )
    wanted = dict.fromkeys([*wanted_artifacts(source), *filter(None, published.values())])
    stale = assess(release, source, list(wanted), gated=True, repo=repo)
    if is_other:
        return Staleness(dict.fromkeys(wanted, f"the source is no longer {earlier}"), stale.remove)
    return stale


def stale_file(release: Release, source: Source, artifact: Artifact) -> str | None:
    entries = release.manifest.of_quant(artifact.label)
    if not entries:
        return "not made yet"
    old, new = entries[0].inputs, file_inputs(source, artifact)
    if change := _change(old, new):
        moved = [
            what for name, what in REPLACED.items() if name in old.keys() & new and old[name] != new[name]
        ]
        if moved:
            return (
                f"{change}. The source changed its own {' and '.join(moved)}, which the recipe still replaces"
            )
        return change
    matrix = release.manifest.with_role("imatrix") if artifact.uses_imatrix else ()
    damage = release.damage([*entries, *matrix])
    return f"{damage}, so it is rebuilt" if damage else None


def stale_verdict(release: Release, source: Source, artifact: Artifact) -> str | None:
    for entry in release.manifest.of_quant(artifact.label):
        verdict = entry.verdict
        if not verdict or not verdict.passed or verdict.sha256 != entry.sha256 or not release.manifest.report:
            return "it has not passed the gate yet"
        wanted, depth = dict(verdict_inputs(source, artifact)), verdict.inputs.get("depth", "")
        if not source.sets_depth and depth.isdecimal() and int(depth) > source.quality_tokens:
            wanted["depth"] = depth
        if change := _change(verdict.inputs, wanted):
            return change
        for dependency in filter(is_installed, verdict.lacked):
            return f"{dependency} is installed now, so a check that could not run does"
    return None


def _change(old: Hashes, new: Hashes) -> str | None:
    for name in (*CHANGES, *new, *old):
        if old.get(name) != new.get(name):
            is_key = name.startswith("recipe.")
            return CHANGES.get(
                name, f"{name.removeprefix('recipe.')} changed" if is_key else "its inputs changed"
            )
    return None


def _stale_documents(release: Release, source: Source, repo: str | None) -> str | None:
    if release.manifest.card != card_input(source, repo):
        return "what the card says of the model changed, so the card is rewritten"
    # People may edit the README and Ollama's files.
    edited = {README, *release.files.sizes.keys() & OLLAMA_FILES}
    ours = [entry for entry in release.manifest.with_role("document") if entry.name not in edited]
    damage = release.damage(ours) or (README not in release.files.sizes and f"{README} is missing")
    return f"{damage}, so it is rewritten" if damage else None

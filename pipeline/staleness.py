"""What must be redone, and why. Decided from a manifest alone, so that every machine decides alike."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..formats.manifest import Hashes
from ..hub.source_card import README
from ..validate.gate import is_installed
from .inputs import Inputs
from .job import PROJECTOR
from .release import Release

HEADERS = "headers are rewritten"
CHANGES = {
    "weights": "the weights changed, so everything is redone",
    "tensors_stage": "this ggufpress makes other tensors, so they are redone",
    "script": "llama.cpp's script or the settings that it reads changed, so its tensors are redone",
    "calibration": "the calibration changed, so the importance matrix and its quants are redone",
    "imatrix_stage": "this ggufpress computes another importance matrix, so it and its quants are redone",
    "mix": "the mix's tensor types changed, so those tensors are redone",
    "config": "the config changed, so headers and whatever it is folded into are redone",
    "tokenizer": f"the tokenizer, template or stop ids changed, so {HEADERS}",
    "metadata": f"the name, licence or other metadata changed, so {HEADERS}",
    "layout": "the split changed, so the same tensors go into other files",
    "header_stage": f"this ggufpress writes other headers, so {HEADERS}",
    "runtime": "the runtime's version changed, so the gate runs again",
    "thresholds": "the thresholds changed, so the gate runs again",
    "waivers": "the waivers changed, so the gate runs again",
    "probes": "the probes changed, so the gate runs again",
    "gate_stage": "this ggufpress has another gate, so it runs again",
}


@dataclass(frozen=True)
class Staleness:
    """`redo` has a reason for each stale quant. `documents` has one if only the card or reports are stale."""

    redo: Mapping[str, str]
    remove: tuple[str, ...] = ()
    documents: str | None = None

    @property
    def reasons(self) -> tuple[str, ...]:
        quants: dict[str, list[str]] = {}
        for quant, reason in self.redo.items():
            quants.setdefault(reason, []).append(quant)
        return (
            *(f"{', '.join(names)}: {reason}" for reason, names in quants.items()),
            *(f"{quant}: no longer wanted, so it is removed" for quant in self.remove),
            *([self.documents] if self.documents else []),
        )


def assess(
    release: Release | None, inputs: Inputs, wanted: Sequence[str], *, gated: bool, repo: str | None
) -> Staleness:
    """What `release` needs in order to hold just the `wanted` quants."""
    if not release:
        return Staleness(dict.fromkeys(wanted, "not made yet"))
    redo = {}
    for quant in wanted:
        if reason := stale_file(release, inputs, quant) or (gated and stale_verdict(release, inputs, quant)):
            redo[quant] = reason
    if list(redo) == [PROJECTOR]:
        redo[wanted[0]] = "the projector is loaded beside it"
    remove = tuple(quant for quant in release.manifest.quants if quant not in wanted)
    return Staleness(redo, remove, None if redo or remove else _stale_documents(release, inputs, repo))


def stale_file(release: Release, inputs: Inputs, quant: str) -> str | None:
    entries = release.manifest.of_quant(quant)
    if not entries:
        return "not made yet"
    if change := _change(entries[0].inputs, inputs.of_quant(quant)):
        return change
    matrix = release.manifest.with_role("imatrix") if "calibration" in entries[0].inputs else ()
    damage = release.damage([*entries, *matrix])
    return f"{damage}, so it is rebuilt" if damage else None


def stale_verdict(release: Release, inputs: Inputs, quant: str) -> str | None:
    for entry in release.manifest.of_quant(quant):
        verdict = entry.verdict
        if not verdict or not verdict.passed or verdict.sha256 != entry.sha256 or not release.manifest.report:
            return "it has not passed the gate yet"
        if change := _change(verdict.inputs, inputs.of_verdict(quant)):
            return change
        for part in filter(is_installed, verdict.lacked):
            return f"{part} is installed now, so a check that could not run does"
    return None


def _change(old: Hashes, new: Hashes) -> str | None:
    if old == new:
        return None
    return next(
        (words for name, words in CHANGES.items() if old.get(name) != new.get(name)), "its inputs changed"
    )


def _stale_documents(release: Release, inputs: Inputs, repo: str | None) -> str | None:
    if release.manifest.card != inputs.of_card(repo):
        return "what the card says of the model changed, so the card is rewritten"
    # People may edit the README.
    ours = [entry for entry in release.manifest.with_role("document") if entry.name != README]
    damage = release.damage(ours) or (README not in release.files.sizes and f"{README} is missing")
    return f"{damage}, so it is rewritten" if damage else None

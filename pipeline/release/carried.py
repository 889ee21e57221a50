"""Verdicts on tensors that still hold after a new template, new stop tokens or a new description.

What the mapping computes, and what a quant's tensors hold, does not depend on those keys. So if nothing else
has changed, the results of an earlier release stand, and its tensors are neither read back nor run again.
"""

import hashlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ...formats.gguf_set import GgufSet
from ...formats.header import Metadata
from ...formats.manifest import FileEntry, Hashes
from ...formats.mapped import MappedModel
from ...formats.output import Output
from ...formats.report import Check
from ...validate.definition import Stage
from ...validate.gate import CHECKS
from ..request import Request
from .artifact import Artifact
from .inputs import file_inputs, verdict_inputs
from .reuse import derivations
from .stored import Release

# The inputs of a file that may differ. `tokenizer` covers the template, and the headers show the rest of it.
OF_CHATS = {"template", "tokenizer", "metadata", "source_template", "source_stops", "source_sampling"}
KEYS_OF_CHATS = re.compile(
    r"tokenizer\.(chat_template.*|ggml\.(token_type|suppress_tokens|\w+_token_id))"
    r"|general\.(?!architecture|tensor_extra|alignment).*|(ggufpress\.(source|chat)|custom)\..*"
)
# A quant's own keys, which the mapping has nothing to do with.
KEYS_OF_A_QUANT = ("quantize.", "split.")
CARRIED = " That was found for the same tensors by an earlier run."


@dataclass(frozen=True)
class Judged:
    """A quant of an earlier release, which passed the same gate with the same source."""

    release: Release
    entries: tuple[FileEntry, ...]

    @property
    def gguf(self) -> GgufSet:
        return GgufSet(self.release.files, tuple(entry.name for entry in self.entries))

    def checks(self, stage: Stage, files: tuple[str, ...]) -> list[Check] | None:
        """None if one of them lacked a program or room, which may be here now."""
        assert self.release.manifest.report
        checks = [
            check
            for check in self.release.manifest.report.checks
            if check.name in CHECKS and CHECKS[check.name].stage == stage and check.files == files
        ]
        if not checks or any(check.needs or check.shortage or check.status == "failed" for check in checks):
            return None
        return [_as_carried(check) for check in checks]


def carried_mapping(
    releases: Sequence[Release],
    request: Request,
    artifacts: Sequence[Artifact],
    model: MappedModel,
    keys: Metadata,
) -> list[Check] | None:
    for artifact in artifacts:
        for judged in _judged_alike(releases, request, artifact, model):
            old = judged.gguf.header.metadata
            if _of_tensors(
                {key: old[key] for key in old if not key.startswith(KEYS_OF_A_QUANT)}
            ) == _of_tensors(keys):
                return judged.checks("mapping", ())
    return None


def carried_weights(
    releases: Sequence[Release], request: Request, artifact: Artifact, model: MappedModel, output: Output
) -> list[Check] | None:
    for judged in _judged_alike(releases, request, artifact, model):
        if judged.gguf.names == output.names and _has_same_tensors(judged, output):
            return judged.checks("weights", output.names)
    return None


def _judged_alike(
    releases: Sequence[Release], request: Request, artifact: Artifact, model: MappedModel
) -> Iterator[Judged]:
    if not artifact.mix or request.options.remake:
        return
    made, judged = file_inputs(request, artifact), verdict_inputs(request, artifact)
    for release in releases:
        entries = release.manifest.of_quant(artifact.label)
        if not entries or not release.manifest.report or release.manifest.derivations != derivations(model):
            continue
        is_alike = all(
            entry.verdict
            and entry.verdict.passed
            and entry.verdict.sha256 == entry.sha256
            and _agree(entry.inputs, made, OF_CHATS)
            and _agree(entry.verdict.inputs, judged, {"file", "probes"})
            for entry in entries
        )
        if is_alike and not release.damage(entries):
            yield Judged(release, entries)


def _agree(old: Hashes, new: Hashes, free: set[str]) -> bool:
    return all(old.get(name) == new.get(name) for name in {*old, *new} - free)


def _of_tensors(metadata: Metadata) -> Metadata:
    return {key: value for key, value in metadata.items() if not KEYS_OF_CHATS.fullmatch(key)}


def _has_same_tensors(judged: Judged, output: Output) -> bool:
    """The old header, followed by the new file's data, must have the hash that was judged."""
    for entry, old, path, new in zip(
        judged.entries, judged.gguf.headers, output.paths, output.headers, strict=True
    ):
        if old.tensors != new.tensors or _of_tensors(old.metadata) != _of_tensors(new.metadata):
            return False
        digest = hashlib.sha256(judged.release.files.read(entry.name, 0, old.data_start))
        with path.open("rb") as file:
            file.seek(new.data_start)
            if hashlib.file_digest(file, digest.copy).hexdigest() != entry.sha256:
                return False
    return True


def _as_carried(check: Check) -> Check:
    """Without the sample answer, which was to a prompt of the old template."""
    figures = {name: value for name, value in check.figures.items() if name not in ("question", "answer")}
    return check.model_copy(
        update={"summary": check.summary.removesuffix(CARRIED) + CARRIED, "figures": figures}
    )

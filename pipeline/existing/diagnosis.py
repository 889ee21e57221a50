"""What is wrong with a published file's header, and whether another header would put it right."""

import hashlib
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from ...convert.vocab.encoding import TRIGGERS
from ...core.digests import digest_of
from ...core.errors import SourceError
from ...formats.header import Header, Metadata, encode_entry, string
from ...formats.mapped import MappedModel
from ...formats.outcomes import Advice
from ...formats.output import has_imatrix
from ...formats.report import EFFECTS, Check, Effect, not_run
from ...formats.vocab import vocabulary_keys
from ...recipes.catalogue import Found
from ...recipes.options import Options
from ...recipes.schema import Recipe
from ...runtime.choice import choose_runtimes
from ...validate.checks.generation_defaults import repaired_generation_defaults
from ...validate.checks.hyperparameters import repaired_hyperparameters
from ...validate.gate import BEFORE_WEIGHTS, is_installed, run_checks, with_waivers
from ...validate.subject import Subject
from ...validate.vocab.repair import repaired_metadata
from ..release.artifact import VOCABULARY
from ..release.inputs import verdict_inputs
from ..request import Request, resolve
from ..source_text import SourceText, gate_subject, open_source_text
from .files import ExistingFile
from .variants import as_in_file

EFFECT_WORDS: dict[Effect, str] = {
    "weights": "The model computes something else",
    "chat": "Chats or stopping are broken",
    "text": "Ordinary text gets wrong tokens",
    "rare": "Only rare input or decoding is affected",
}


@dataclass(frozen=True)
class Diagnosis:
    advice: Advice
    reason: str
    findings: tuple[Check, ...] = ()


def rank(check: Check) -> int:
    return EFFECTS.index(check.effect or "text")


def failures(checks: Sequence[Check]) -> tuple[Check, ...]:
    """Without those that llama.cpp's limits cause, which neither a new header nor a new file would mend."""
    faults = [check for check in checks if check.status == "failed" and not check.failed_by_limits]
    return tuple(sorted(faults, key=rank))


def _vocabulary_digest(metadata: Metadata) -> str:
    """Equal for two files that libllama tokenizes alike, whatever each is called."""
    keys = dict(vocabulary_keys(metadata))
    name = str(keys.pop("general.name", string("")).data).lower()
    entries = b"".join(encode_entry(key, keys[key]) for key in sorted(keys))
    return digest_of(hashlib.sha256(entries).hexdigest(), TRIGGERS.findall(name))


class Auditor:
    """Judges headers against one source. Each distinct vocabulary is judged once."""

    def __init__(self, request: Request, scratch: Path) -> None:
        self.request = request
        self._scratch = scratch
        self._stack = ExitStack()
        self._judged: dict[str, tuple[Check, ...]] = {}

    @cached_property
    def fingerprint(self) -> str:
        """Of the source and the gate: while it holds, so do the results."""
        return digest_of(verdict_inputs(self.request, VOCABULARY), is_installed("llama-server"))

    @cached_property
    def text(self) -> SourceText:
        return self._stack.enter_context(open_source_text(self.request))

    @property
    def subject(self) -> Subject:
        return gate_subject(self.request, self.text, self._scratch)

    @cached_property
    def _mapping(self) -> tuple[MappedModel | None, str]:
        return self.request.checkpoint.try_mapping()

    def close(self) -> None:
        """The results are kept."""
        self._stack.close()
        vars(self).pop("text", None)

    def judge(self, headers: Sequence[Header], names: tuple[str, ...]) -> tuple[Check, ...]:
        model, reason = None, "The file has no tensors."
        if any(header.tensors for header in headers):
            model, reason = self._mapping
            model = model and as_in_file(headers[0], model, self.request.checkpoint.files)
        subject = self.subject.with_model(model).with_built(
            metadata=headers[0].metadata, headers={names: headers}
        )
        key = _vocabulary_digest(headers[0].metadata)
        if key not in self._judged:
            self._judged[key] = run_checks(subject, BEFORE_WEIGHTS)
        unmapped = with_waivers([not_run("hyperparameters", reason)], self.request.recipe.waivers)
        return (*self._judged[key], *(() if model else unmapped), *run_checks(subject, ["header"]))

    def repaired_keys(self, header: Header, findings: Sequence[Check]) -> Metadata:
        """Raises `SourceError` if the tensors were made for another vocabulary."""
        if self.request.checkpoint.reference_file:
            raise SourceError("A new header needs the model's checkpoint.", "Name that with --source.")
        names = {check.name for check in findings}
        if "hyperparameters" in names and (model := self._mapping[0]):
            model = as_in_file(header, model, self.request.checkpoint.files)
            header = replace(header, metadata=repaired_hyperparameters(model, header))
        if "generation_defaults" in names:
            header = replace(
                header, metadata=repaired_generation_defaults(self.subject.source, header.metadata)
            )
        if names <= {"hyperparameters", "generation_defaults", "file_type"}:
            return header.metadata
        return repaired_metadata(header, self.subject.source.vocab_source)

    def obstacle(self, file: ExistingFile, findings: Sequence[Check], repaired: Metadata) -> str | None:
        """Why the repaired header would not make the file right. It is judged, not assumed."""
        first, *others = file.headers
        left = failures(self.judge([replace(first, metadata=repaired), *others], file.names))
        if left:
            return f"No header can fix this: {left[0].summary}"
        if has_imatrix(first) and any(check.effect in ("weights", "text") for check in findings):
            return "Its importance matrix was computed under this fault, so the tensors are tainted too."
        return None

    def diagnose(self, file: ExistingFile) -> Diagnosis:
        checks = self.judge(file.headers, file.names)
        findings = failures(checks)
        unjudged = "".join(
            f" {c.summary}" for c in checks if c.name == "hyperparameters" and c.status == "not_run"
        )
        if not findings:
            felt = [check for check in checks if check.failed_by_limits]
            found = f"No other file would do better. {felt[0].summary}" if felt else "Nothing was found."
            return Diagnosis("leave", found + unjudged)
        worst = f"{EFFECT_WORDS[findings[0].effect or 'text']}. {findings[0].summary}"
        if findings[0].effect == "rare":
            return Diagnosis("leave", worst + unjudged, findings)
        try:
            obstacle = self.obstacle(file, findings, self.repaired_keys(file.headers[0], findings))
        except SourceError as error:
            obstacle = error.cause
        if obstacle:
            return Diagnosis(
                "reconvert", f"{EFFECT_WORDS[findings[0].effect or 'text']}. {obstacle}", findings
            )
        return Diagnosis("repair", worst, findings)


class Auditors:
    """An auditor for each source, of which only the latest holds its tokenizer."""

    def __init__(self, options: Options, scratch: Path) -> None:
        # One runtime serves all sources, whatever their recipes say.
        runtimes = choose_runtimes(options.runtime)
        self.runtime = runtimes[0]
        self._options = replace(options, runtime=[runtime.place for runtime in runtimes])
        self._scratch = scratch
        self._known: dict[str, Auditor] = {}
        self._latest: Auditor | None = None

    def source_of(self, file: ExistingFile) -> str:
        return str(self._options.source or file.named_source())

    def of(self, source: str) -> Auditor:
        if source not in self._known:
            found = source if self._options.source else Found(None, Recipe(source=source))
            self._known[source] = Auditor(resolve(found, self._options), self._scratch)
        if self._latest is not self._known[source]:
            self.close()
        self._latest = self._known[source]
        return self._latest

    def close(self) -> None:
        if self._latest:
            self._latest.close()

"""What is wrong with a published file's header, and whether another header would put it right."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, get_args

from ..core.digests import digest_of
from ..core.errors import SourceError, UsageError
from ..formats.header import Header, Metadata
from ..formats.mapped import MappedModel
from ..formats.outcomes import Advice
from ..formats.output import has_imatrix
from ..formats.report import Check, Effect, apply_waivers
from ..recipes.catalogue import Found
from ..recipes.schema import Recipe
from ..validate.gate import Gate, is_installed, not_run
from ..validate.mapping.checks import compare_layout, mend_hyperparameters
from ..validate.same_vocabulary import vocabulary_digest
from ..validate.vocab.mend import mend_metadata
from .blueprint import make_gate, try_mapping
from .inputs import Inputs
from .job import VOCAB, Job, open_job
from .shelves import Shelved

EFFECTS: dict[Effect, str] = {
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
    return get_args(Effect).index(check.effect or "text")


def failures(checks: Sequence[Check]) -> tuple[Check, ...]:
    return tuple(sorted((check for check in checks if check.status == "failed"), key=rank))


class Examiner:
    """Judges headers against one source. Each distinct vocabulary is judged once."""

    def __init__(self, job: Job, scratch: Path) -> None:
        self.job = job
        self._scratch = scratch
        self._stack = ExitStack()
        self._judged: dict[str, tuple[Check, ...]] = {}

    @cached_property
    def fingerprint(self) -> str:
        """Of the source and the gate: while it holds, so do the results."""
        return digest_of(Inputs(self.job).of_verdict(VOCAB), is_installed("llama-server"))

    @cached_property
    def gate(self) -> Gate:
        return make_gate(self.job, self._stack.enter_context(self.job.open_tokenizer()), self._scratch)

    @cached_property
    def _mapping(self) -> tuple[MappedModel | None, str]:
        return try_mapping(self.job)

    def rest(self) -> None:
        """Let go of the tokenizer, and keep the results."""
        self._stack.close()
        vars(self).pop("gate", None)

    def judge(self, headers: Sequence[Header], names: Sequence[str]) -> tuple[Check, ...]:
        key = vocabulary_digest(headers[0].metadata)
        if key not in self._judged:
            self._judged[key] = self.gate.judge_header(headers[0].metadata)
        model, reason = (
            self._mapping if any(h.tensors for h in headers) else (None, "The file has no tensors.")
        )
        layout = [compare_layout(model, headers, names)] if model else not_run(["hyperparameters"], reason)
        return (*self._judged[key], *apply_waivers(layout, self.job.recipe.waivers))

    def mend(self, header: Header, findings: Sequence[Check]) -> Metadata:
        """Raises `SourceError` if the tensors were made for another vocabulary."""
        names, gate = {check.name for check in findings}, self.gate
        if "hyperparameters" in names and (model := self._mapping[0]):
            header = replace(header, metadata=mend_hyperparameters(model, header))
        if names <= {"hyperparameters"}:
            return header.metadata
        table, roles = self.job.recipe.tokenizer, gate.roles.tokens
        return mend_metadata(header, gate.tokenizer, table, roles=roles, options=gate.probes).metadata

    def obstacle(self, shelved: Shelved, findings: Sequence[Check], mended: Metadata) -> str | None:
        """Why the mended header would not make the file right. It is judged, not assumed."""
        first, *others = shelved.headers
        if left := failures(self.judge([replace(first, metadata=mended), *others], shelved.names)):
            return f"No header mends this: {left[0].summary}"
        if has_imatrix(first) and any(check.effect in ("weights", "text") for check in findings):
            return "Its importance matrix was computed under this fault, so the tensors are tainted too."
        return None

    def diagnose(self, shelved: Shelved) -> Diagnosis:
        checks = self.judge(shelved.headers, shelved.names)
        findings = failures(checks)
        unjudged = "".join(
            f" {c.summary}" for c in checks if c.name == "hyperparameters" and c.status == "not_run"
        )
        if not findings:
            return Diagnosis("leave", f"Nothing was found.{unjudged}")
        worst = f"{EFFECTS[findings[0].effect or 'text']}. {findings[0].summary}"
        if findings[0].effect == "rare":
            return Diagnosis("leave", worst + unjudged, findings)
        try:
            obstacle = self.obstacle(shelved, findings, self.mend(shelved.headers[0], findings))
        except SourceError as error:
            obstacle = error.cause
        if obstacle:
            return Diagnosis("reconvert", f"{EFFECTS[findings[0].effect or 'text']}. {obstacle}", findings)
        return Diagnosis("repair", worst, findings)


class Examiners:
    """An examiner for each source, of which only the latest holds its tokenizer."""

    def __init__(self, options: Mapping[str, Any], scratch: Path) -> None:
        self._options = options
        self._scratch = scratch
        self._known: dict[str, Examiner] = {}
        self._latest: Examiner | None = None

    def source_of(self, shelved: Shelved) -> str:
        if source := self._options.get("source") or shelved.named_source():
            return str(source)
        raise UsageError(
            f"Neither the card nor the header names the source of {shelved.names[0]}.", "Pass --source."
        )

    def of(self, source: str) -> Examiner:
        if source not in self._known:
            found = source if self._options.get("source") else Found(None, Recipe(source=source))
            self._known[source] = Examiner(open_job(found, self._options), self._scratch)
        if self._latest is not self._known[source]:
            self.close()
        self._latest = self._known[source]
        return self._latest

    def close(self) -> None:
        if self._latest:
            self._latest.rest()

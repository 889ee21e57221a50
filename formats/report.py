"""`report.json`: what the gate checked, and what it found."""

from collections.abc import Mapping
from typing import Literal, get_args

from pydantic import BaseModel, ConfigDict, JsonValue, computed_field

from ..core.errors import GgufpressError

Status = Literal["passed", "failed", "limited", "waived", "not_run"]
Dependency = Literal["torch", "peft", "sentence_transformers", "llama-server", "ollama"]

# What a failure does to a user, worst first: the weights compute something else; chats or stopping
# are broken; ordinary text gets other ids; only rare input or decoding differs.
Effect = Literal["weights", "chat", "text", "rare"]
EFFECTS: tuple[Effect, ...] = get_args(Effect)


class Record(BaseModel):
    """A frozen value that is stored as JSON."""

    model_config = ConfigDict(frozen=True, defer_build=True)


class Example(Record):
    """The shortest text found that shows a difference, with the tokens of both sides."""

    text: str
    cause: str = ""
    source_ids: tuple[int, ...] = ()
    runtime_ids: tuple[int, ...] = ()
    source_pieces: tuple[str, ...] = ()
    runtime_pieces: tuple[str, ...] = ()


class Limit(Record):
    """Something that llama.cpp does differently from the source.

    No file can fix it, unless there is an `alternative`, which says at what price. Ordinary use meets an
    `ordinary` one. A `material` one fails its check, unless the user `accepted` it, for this reason.
    """

    name: str
    description: str
    count: int = 0
    example: Example | None = None
    alternative: str = ""
    ordinary: bool = False
    material: bool = False
    accepted: str | None = None


class Shortage(Record):
    """A check did not run for lack of this `resource`, of which it needs so many bytes."""

    resource: Literal["memory", "disk"]
    size: int


class Check(Record):
    """`summary` is a sentence for people; for `not_run` it gives the reason.

    `files` names the files that were judged; empty means all. `needs` names what a `not_run` check lacked,
    where installing that would let it run, and `shortage` what a larger machine would give it.
    A failure is `repairable` if a new header would fix it. One that is `failed_by_limits` has no other cause.
    `runtime` names the llama.cpp that judged, unless that is the report's own.
    """

    name: str
    status: Status
    summary: str
    files: tuple[str, ...] = ()
    figures: Mapping[str, JsonValue] = {}
    examples: tuple[Example, ...] = ()
    limits: tuple[Limit, ...] = ()
    effect: Effect | None = None
    repairable: bool = False
    failed_by_limits: bool = False
    needs: Dependency | None = None
    shortage: Shortage | None = None
    waiver: str | None = None
    runtime: str | None = None


class ChatChange(Record):
    """A test conversation as the source's template writes it, and as its replacement does.

    None stands for a template that rejects it, or is absent.
    """

    conversation: str
    source: str | None
    replaced: str | None


class Report(Record):
    """`files` were judged. `notes` are the choices made and the things disclosed, as sentences.

    `reference_file` names the GGUF file that stood for the source, if no checkpoint did.
    """

    format: Literal[1] = 1
    source: str
    runtime: str
    files: tuple[str, ...] = ()
    checks: tuple[Check, ...]
    notes: tuple[str, ...] = ()
    changed_chats: tuple[ChatChange, ...] = ()
    reference_file: str = ""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool:
        """No check failed. A check that did not run has not passed, but it has not failed either."""
        return not self.failures

    @property
    def failures(self) -> tuple[Check, ...]:
        return tuple(check for check in self.checks if check.status == "failed")


class GateError(GgufpressError):
    """The gate refused a file. `report` says why."""

    exit_code = 1

    def __init__(self, cause: str, advice: str = "", report: Report | None = None) -> None:
        super().__init__(cause, advice)
        self.report = report


def not_run(name: str, reason: str, files: tuple[str, ...] = (), shortage: Shortage | None = None) -> Check:
    return Check(name=name, status="not_run", summary=reason, files=files, shortage=shortage)


def of_memory(size: int) -> Shortage:
    return Shortage(resource="memory", size=size)


def of_disk(size: int) -> Shortage:
    return Shortage(resource="disk", size=size)

"""What the commands other than `build` and `validate` return, and print with `--json`."""

from collections.abc import Mapping
from typing import Literal

from pydantic import computed_field

from .manifest import Origin
from .report import Check, Limit, Record, Report

Advice = Literal["reconvert", "repair", "unknown", "leave"]


class Forecast(Record):
    """What a build would do. Sizes are bytes; `disk` includes the weights that are still to download."""

    source: Origin
    architecture: str | None
    files: Mapping[str, int]
    download: int
    disk: int
    # What `publish` takes without --max-disk, and the least that it can do with.
    disk_to_publish: int
    smallest_disk: int
    batches: tuple[tuple[str, ...], ...]
    memory: int
    # A rough estimate for this machine, and 0 if no quant is calibrated.
    calibration_seconds: int
    planned_checks: Mapping[str, str]
    limits: tuple[Limit, ...]
    report: Report


class PlannedFile(Record):
    """A file that a dry run would send. `size` is None where only the build can tell it."""

    name: str
    kind: str
    size: int | None = None


class Publication(Record):
    """`url` is the commit, pull request or folder. It is None, with no `reasons`, if nothing was stale.

    `readers` says who can read the destination. A dry run has no `url`: its `planned` files would be sent,
    and its `removed` ones deleted.
    """

    source: Origin
    destination: str
    readers: str = ""
    url: str | None = None
    reasons: tuple[str, ...] = ()
    files: tuple[str, ...] = ()
    removed: tuple[str, ...] = ()
    planned: tuple[PlannedFile, ...] = ()
    report: Report | None = None


class Task(Record):
    """One model of a recipe, and what `watch` or `republish` found or did.

    A `matched` model is not the recipe's own source, but one that its watch patterns found. No runner with
    less than `least_disk` bytes can publish it.
    """

    recipe: str
    source: str
    destination: str = ""
    runner: str = ""
    matched: bool = False
    status: Literal["current", "stale", "published", "failed"]
    reasons: tuple[str, ...] = ()
    files: Mapping[str, int] = {}
    least_disk: int = 0
    url: str | None = None
    error: str | None = None
    exit_code: int = 0


class Survey(Record):
    """Tasks by outcome. `stale` can be given to a CI matrix as it is."""

    stale: tuple[Task, ...] = ()
    published: tuple[Task, ...] = ()
    failed: tuple[Task, ...] = ()
    current: tuple[Task, ...] = ()


class AuditedFile(Record):
    """`findings` are the failed checks, worst first. `reason` says why the advice is what it is."""

    path: str
    advice: Advice
    reason: str
    source: str | None = None
    shards: int = 1
    findings: tuple[Check, ...] = ()


class Audit(Record):
    files: tuple[AuditedFile, ...]


class KeyChange(Record):
    """Short renderings of a header key's values. None means that the key is absent."""

    key: str
    old: str | None
    new: str | None


class RepairedFile(Record):
    """`report` is absent for a dry run and for a file that was left as it is, and `reason` then says why."""

    path: str
    status: Literal["repaired", "would_repair", "unchanged", "unrepairable"]
    reason: str = ""
    changes: tuple[KeyChange, ...] = ()
    report: Report | None = None


class Repair(Record):
    files: tuple[RepairedFile, ...]
    url: str | None = None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool:
        return all(file.status != "unrepairable" for file in self.files)


class Part(Record):
    """Something that is `found`, or that a `remedy` installs. The `checks` need it."""

    name: str
    found: str | None = None
    remedy: str | None = None
    checks: tuple[str, ...] = ()


class Diagnosis(Record):
    parts: tuple[Part, ...]
    can_run: tuple[str, ...]

"""Collecting one run's checks, stopping at the first stage that fails, and binding verdicts to files."""

from collections.abc import Iterable, Sequence

from ..formats.manifest import FileEntry, Hashes, Verdict
from ..formats.report import Check, GateError, Report
from ..runtime.library import runtime_version
from ..validate.gate import PROOF, WEIGHT_CHECKS, not_run
from ..validate.projector import NAME as PROJECTOR_LOADS

ADVICE = "Mend the cause shown. A difference that you accept can be waived with --waive CHECK:REASON."
NEEDED_TO_PUBLISH = {
    PROOF: "Install the `reference` extra (`make publish-RECIPE` does)",
    PROJECTOR_LOADS: "Put a recent llama-server on PATH",
}


def make_report(source: str, files: Iterable[str], checks: Iterable[Check], notes: Iterable[str]) -> Report:
    return Report(
        source=source,
        runtime=runtime_version(),
        files=tuple(files),
        checks=tuple(checks),
        notes=tuple(dict.fromkeys(notes)),
    )


def with_unreached(checks: Sequence[Check], reason: str) -> list[Check]:
    """The weight checks that never began are listed too, as not run."""
    begun = {check.name for check in checks}
    return [*checks, *not_run((name for name in WEIGHT_CHECKS if name not in begun), reason)]


def require_pass(report: Report) -> None:
    if not report.passed:
        checks = with_unreached(report.checks, "An earlier check failed.")
        names = ", ".join(dict.fromkeys(check.name for check in report.failures))
        raise GateError(
            f"The gate failed: {names}.", ADVICE, report.model_copy(update={"checks": tuple(checks)})
        )


def require_proof(checks: Iterable[Check]) -> None:
    for check in checks:
        if check.name in NEEDED_TO_PUBLISH and check.status == "not_run":
            raise unproved(check.name, check.summary)


def unproved(name: str, reason: str) -> GateError:
    return GateError(
        f"Publishing needs the check {name}, which did not run. {reason}",
        f"{NEEDED_TO_PUBLISH[name]}, or pass --waive {name}:REASON.",
    )


def with_verdict(entry: FileEntry, report: Report, inputs: Hashes) -> FileEntry:
    own = [check for check in report.checks if not check.files or entry.name in check.files]
    verdict = Verdict(
        passed=all(check.status != "failed" for check in own),
        sha256=entry.sha256,
        inputs=inputs,
        lacked=tuple(sorted({check.needs for check in own if check.needs})),
    )
    return entry.model_copy(update={"verdict": verdict})

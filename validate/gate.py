"""The registry of checks, and the one runner that orders, waives and reports them for every command."""

import shutil
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from importlib.util import find_spec
from itertools import groupby
from typing import get_args

from ..core.errors import OldRuntimeError, UsageError, did_you_mean
from ..core.plugins import load_modules
from ..formats.findings import RUNTIME
from ..formats.report import Check, GateError, Report, not_run
from ..runtime.architectures import require_support
from ..runtime.choice import using
from ..runtime.ggml import type_id
from ..runtime.install import Runtime
from ..runtime.library import runtime_version
from ..runtime.server import find_server
from .checks.source_outputs import NO_TORCH
from .definition import CheckDefinition, Stage
from .limits.catalogue import LIMIT_NAMES
from .subject import Results, SharedWork, Source, Subject

STAGES: tuple[Stage, ...] = get_args(Stage)
BEFORE_WEIGHTS: tuple[Stage, ...] = ("vocabulary", "chat")
IF_MISSING = {
    "torch": NO_TORCH,
    "llama-server": "llama-server is not on PATH.",
    "ollama": "ollama is not on PATH.",
}
HOW_TO_INSTALL = {
    "peft": "Install the `reference` extra (`make publish-RECIPE` does)",
    "torch": "Install the `reference` extra (`make publish-RECIPE` does)",
    "llama-server": "Use `make publish-RECIPE`, or put a recent llama-server on PATH",
}
ADVICE = "Fix the cause shown. A difference that you accept can be waived with --waive NAME:REASON."


def _find_checks() -> dict[str, CheckDefinition]:
    found = [module.CHECK for module in load_modules(f"{__package__}.checks")]
    found.sort(key=lambda check: (STAGES.index(check.stage), check.order))
    return {check.name: check for check in found}


CHECKS = _find_checks()


def gate_revision() -> int:
    """Each new check, and each new revision of a check, raises it."""
    return sum(check.revision for check in CHECKS.values())


def run_checks(subject: Subject, stages: Collection[Stage] = STAGES) -> tuple[Check, ...]:
    """The results of those checks of these stages that apply, in each runtime, with the recipe's waivers."""
    checks = [check for check in CHECKS.values() if check.stage in stages]
    results = _run_in_order(checks, subject, None)
    for runtime in subject.resources.other_runtimes:
        with using(runtime):
            found = _run_in_other_runtime(
                [check for check in checks if check.in_each_runtime], subject, runtime
            )
        results += tuple(check.model_copy(update={"runtime": runtime.name}) for check in found)
    return results


def _run_in_order(
    checks: Iterable[CheckDefinition], subject: Subject, other: Runtime | None
) -> tuple[Check, ...]:
    runtime_name = other.name if other else None
    earlier = [check for check in subject.results.earlier if check.runtime == runtime_name]
    results: tuple[Check, ...] = ()
    for _, of_stage in groupby(checks, key=lambda check: check.stage):
        with SharedWork(subject) as work:
            for check in of_stage:
                so_far = replace(subject, results=Results(earlier, this_run=results))
                found = _run(check, so_far, work, other)
                results += with_waivers(found, subject.source.recipe.waivers)
    return results


def _run_in_other_runtime(
    checks: Iterable[CheckDefinition], subject: Subject, runtime: Runtime
) -> Iterable[Check]:
    """One that is too old says nothing against the file."""
    try:
        require_support(
            {key: value for key, value in subject.built.metadata.items() if not key.startswith("split.")}
        )
        for headers in subject.built.headers.values():
            for tensor_type in {tensor.type for header in headers for tensor in header.tensors}:
                type_id(tensor_type)
        return _run_in_order(checks, subject, runtime)
    except OldRuntimeError as error:
        return [not_run(RUNTIME, error.cause)]


def _run(
    check: CheckDefinition, subject: Subject, work: SharedWork, other: Runtime | None
) -> Iterable[Check]:
    if (check.needs_checkpoint and not subject.source.has_checkpoint) or not check.applies(subject):
        return []
    projector = subject.built.projector
    files = (projector.name,) if projector else ()
    if "llama-server" in check.needs and other and not other.server:
        return [not_run(check.name, "It has no llama-server of its own.", files)]
    missing = next((each for each in check.needs if not is_installed(each)), None)
    if missing:
        return [not_run(check.name, IF_MISSING[missing], files).model_copy(update={"needs": missing})]
    return check.run(subject, work)


def is_installed(dependency: str) -> bool:
    if dependency in ("torch", "peft", "sentence_transformers"):
        return bool(find_spec(dependency))
    return bool(find_server() if dependency == "llama-server" else shutil.which(dependency))


def with_waivers(checks: Iterable[Check], waivers: Mapping[str, str]) -> tuple[Check, ...]:
    """A waiver accepts one limit, or covers a whole check that failed or did not run."""
    results = []
    for check in checks:
        if check.limits and check.status in ("limited", "not_run"):
            check = _with_material_limits(check, waivers)
        if check.name in waivers and check.status in ("failed", "not_run"):
            check = check.model_copy(update={"status": "waived", "waiver": waivers[check.name]})
        results.append(check)
    return tuple(results)


def _with_material_limits(check: Check, waivers: Mapping[str, str]) -> Check:
    """A limit that users would feel fails the check, unless it is accepted."""
    limits = tuple(
        limit.model_copy(update={"accepted": waivers.get(limit.name)}) if limit.material else limit
        for limit in check.limits
    )
    check = check.model_copy(update={"limits": limits})
    refused = [limit for limit in limits if limit.material and not limit.accepted]
    if not refused:
        return check
    sentences = [check.summary]
    for limit in refused:
        sentences += [
            limit.description,
            limit.alternative,
            f"To accept that, pass --waive {limit.name}:REASON.",
        ]
    effect = "weights" if CHECKS[check.name].stage in ("mapping", "vision") else "chat"
    failure = {"status": "failed", "summary": " ".join(filter(None, sentences)), "failed_by_limits": True}
    return check.model_copy(update=failure | {"effect": "text" if check.name == "token_ids" else effect})


def with_parts_required(checks: Iterable[Check]) -> tuple[Check, ...]:
    """A part that cannot be proved fails. Without torch no weight is compared, and the verdict says that."""
    results = []
    for check in checks:
        option = CHECKS[check.name].leave_out if check.name in CHECKS else ""
        if option and check.status == "not_run" and check.needs != "torch":
            summary = (
                f"This part of the model cannot be proved. {check.summary} To leave it out, pass {option}."
            )
            check = check.model_copy(update={"status": "failed", "summary": summary})
        results.append(check)
    return tuple(results)


def with_required(checks: Iterable[Check], required: Collection[str]) -> tuple[Check, ...]:
    """A required check that did not run has failed."""
    results = []
    for check in checks:
        if check.name in required and check.status == "not_run":
            summary = f"It is required, and did not run. {check.summary}"
            check = check.model_copy(update={"status": "failed", "summary": summary})
        results.append(check)
    return tuple(results)


def with_absent(checks: Sequence[Check], required: Iterable[str]) -> tuple[Check, ...]:
    """When all stages are over: the required checks that gave no result are listed as not run."""
    absent = [name for name in dict.fromkeys(required) if all(check.name != name for check in checks)]
    return (*checks, *(not_run(name, "It found nothing to judge in this model.") for name in absent))


def require_known_checks(names: Iterable[str], verb: str) -> None:
    """A limit can be waived too, though not required."""
    known = [*CHECKS, *LIMIT_NAMES] if verb == "waive" else list(CHECKS)
    for name in names:
        if name not in known:
            raise UsageError(
                f"There is no check named {name} to {verb}.",
                f"{did_you_mean(name, known)}The checks are {', '.join(CHECKS)}.",
            )


def with_unreached(checks: Sequence[Check], reason: str) -> tuple[Check, ...]:
    """The weight checks that never began are listed too, as not run."""
    begun = {check.name for check in checks}
    unreached = [name for name, check in CHECKS.items() if check.always_listed and name not in begun]
    return (*checks, *(not_run(name, reason) for name in unreached))


def make_report(source: str, files: Iterable[str], checks: Iterable[Check], notes: Iterable[str]) -> Report:
    return Report(
        source=source,
        runtime=runtime_version(),
        files=tuple(files),
        checks=tuple(checks),
        notes=tuple(dict.fromkeys(notes)),
    )


def with_reference(report: Report, source: Source) -> Report:
    if source.has_checkpoint or not source.gguf:
        return report
    return report.model_copy(update={"reference_file": source.gguf.file_name})


def require_pass(report: Report) -> None:
    if not report.passed:
        checks = with_unreached(report.checks, "An earlier check failed.")
        names = ", ".join(dict.fromkeys(check.name for check in report.failures))
        raise GateError(f"The gate failed: {names}.", ADVICE, report.model_copy(update={"checks": checks}))


def require_publishable(checks: Iterable[Check]) -> None:
    for check in checks:
        definition = CHECKS.get(check.name)
        if definition and definition.needed_to_publish and check.status == "not_run" and not check.runtime:
            remedy = HOW_TO_INSTALL.get(check.needs or "", "Fix the cause")
            if check.shortage:
                remedy = f"Use a machine with more {check.shortage.resource}"
            if definition.stage == "projector":
                remedy += ", leave the projector out with --text-only"
            raise GateError(
                f"Publishing needs the check {check.name}, which did not run. {check.summary}",
                f"{remedy}, or pass --waive {check.name}:REASON.",
            )

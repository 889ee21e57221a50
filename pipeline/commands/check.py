"""`check`: judge a source without its weights, and say what a build would take."""

from dataclasses import replace
from typing import Unpack

from ...core.errors import system_errors_explained
from ...core.files import scratch_folder
from ...formats.outcomes import Forecast
from ...validate.gate import BEFORE_WEIGHTS, CHECKS, is_installed, make_report, run_checks, with_unreached
from ...validate.mapping.lengths import source_lengths
from ...validate.mapping.plan import ProofPlan, plan_proof
from ..options import PathLike, PublishOptions, parse_options
from ..release.artifact import wanted_artifacts
from ..source import resolve
from ..stages.disk import plan_disk
from ..stages.plan import open_plan

# What converting takes, whatever the model's size.
CONVERSION_MEMORY = 600 << 20


@system_errors_explained()
def check(source: PathLike, **options: Unpack[PublishOptions]) -> Forecast:
    """A source that cannot be converted raises. If its vocabulary fails, the report says so."""
    parsed = parse_options(options, PublishOptions)
    resolved = resolve(source, parsed, publishing=bool(parsed.max_disk))
    with (
        resolved.in_runtime(),
        scratch_folder() as scratch,
        open_plan(resolved, wanted_artifacts(resolved), scratch) as plan,
    ):
        disk = plan_disk(plan, gated=True)
        for_publishing = plan_disk(replace(plan, source=replace(resolved, publishing=True)), gated=True)
        batches = disk.batches(resolved.options.max_disk)
        stream = disk.stream(resolved.options.max_disk)
        checks = with_unreached(run_checks(plan.subject, BEFORE_WEIGHTS), "`check` reads no weights.")
        report = make_report(resolved.origin.id, (), checks, plan.notes)
    model, memory = plan.subject.model, resolved.memory
    proof_room = stream.proof_room if stream else None
    proof = plan_proof(model, source_lengths(resolved.files), memory, proof_room) if model else None
    fitting = [size for size in disk.outputs.values() if size <= memory and not stream]
    too_large = [artifact.label for artifact, size in disk.outputs.items() if size > memory]
    return Forecast(
        source=resolved.origin,
        architecture=model.architecture if model else None,
        files=plan.file_sizes(),
        download=disk.download,
        disk=(stream and resolved.options.max_disk) or max(map(disk.peak, batches)),
        smallest_disk=for_publishing.smallest,
        batches=tuple(tuple(artifact.label for artifact in batch) for batch in batches),
        memory=max(CONVERSION_MEMORY, *fitting, proof.memory if proof and proof.fits else 0),
        planned_checks=_planned_checks(proof, too_large, streamed=bool(stream)),
        limits=(*(model.limits if model else ()), *(limit for check in checks for limit in check.limits)),
        report=report,
    )


def _planned_checks(proof: ProofPlan | None, too_large: list[str], *, streamed: bool) -> dict[str, str]:
    names = [name for name, check in CHECKS.items() if check.always_listed]
    if not proof:
        return dict.fromkeys(names, "Will not run: the file has no tensors.")
    plans = dict.fromkeys(names, "Will run on each file.")
    if streamed:
        plans["loads"] = plans["quality"] = "Will not run: each shard is made and sent alone."
    elif too_large:
        plans["loads"] = plans["quality"] = f"Will not run on {', '.join(too_large)}, for lack of memory."
    if is_installed("torch"):
        return plans | {"source_outputs": proof.description}
    return plans | {"source_outputs": "Will not run: torch is not installed."}

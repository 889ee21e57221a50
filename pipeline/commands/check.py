"""`check`: judge a source without its weights, and say what a build would take."""

import math
from dataclasses import replace
from typing import Any

from ...calibrate.default_text import default_tokens, sampled_part
from ...calibrate.duration import calibration_seconds
from ...calibrate.search import TRIED_MIXES
from ...convert.quantize.rounding import compensated_tensors
from ...core.errors import system_errors_explained
from ...core.files import scratch_folder
from ...formats.mapped import MappedModel
from ...formats.outcomes import Forecast
from ...formats.report import Limit
from ...recipes.options import PathLike, parse_options
from ...reference.lengths import source_lengths
from ...validate.gate import (
    BEFORE_WEIGHTS,
    CHECKS,
    is_installed,
    make_report,
    run_checks,
    with_reference,
    with_unreached,
)
from ...validate.mapping.plan import ProofPlan, plan_proof
from ..release.artifact import wanted_artifacts
from ..release.reuse import tensors_of
from ..request import Request, resolve
from ..stages.disk import plan_disk
from ..stages.headers import Headers, expected_headers, file_sizes
from ..stages.model import open_model
from ..stages.prove import subject_of

# What converting takes, whatever the model's size.
CONVERSION_MEMORY = 600 << 20
BYTES_A_TOKEN = 4


@system_errors_explained()
def check(source: PathLike, **options: Any) -> Forecast:
    """A source that cannot be converted raises. If its vocabulary fails, the report says so."""
    parsed = parse_options(options, "check")
    request = resolve(source, parsed, publishing=bool(parsed.max_disk))
    max_disk, memory = parsed.max_disk, request.gate.memory
    with request.in_runtime(), scratch_folder() as scratch, open_model(request, scratch) as model:
        expected = expected_headers(request, model, wanted_artifacts(request), scratch)
        disk = plan_disk(request, model, expected, scratch, gated=True)
        # Publishing measures quality on more tokens, and the baseline's answers wait on disk.
        for_publishing = plan_disk(replace(request, publishing=True), model, expected, scratch, gated=True)
        batches = disk.batches(max_disk)
        stream = disk.stream(max_disk)
        subject = subject_of(request, model, scratch)
        checks = run_checks(subject, BEFORE_WEIGHTS)
        checks = with_unreached(checks, "`check` reads no weights.")
        report = make_report(request.checkpoint.origin.id, (), checks, model.notes)
        report = with_reference(report, subject.source)

    mapped, proof = model.mapped, None
    limits: list[Limit] = []
    if mapped:
        proof = plan_proof(mapped, source_lengths(request.checkpoint.files), memory)
        limits += mapped.limits
    for result in checks:
        limits += result.limits

    memory_needs, too_large = [CONVERSION_MEMORY], []
    for artifact, size in disk.outputs.items():
        if size > memory:
            too_large.append(artifact.label)
        elif not stream:
            memory_needs.append(size)
    if proof and proof.fits:
        memory_needs.append(proof.memory)

    return Forecast(
        source=request.checkpoint.origin,
        architecture=mapped.architecture if mapped else None,
        files=file_sizes(expected),
        download=disk.download,
        disk=max_disk if stream and max_disk else max(map(disk.peak, batches)),
        smallest_disk=for_publishing.smallest,
        disk_to_publish=for_publishing.peak(tuple(expected)),
        batches=tuple(tuple(artifact.label for artifact in batch) for batch in batches),
        memory=max(memory_needs),
        calibration_seconds=_calibration_seconds(request, mapped, expected) if mapped else 0,
        planned_checks=_planned_checks(request, proof, too_large, streamed=bool(stream)),
        limits=tuple(limits),
        report=report,
    )


def _calibration_seconds(request: Request, model: MappedModel, expected: Headers) -> int:
    """On all of the command's threads."""
    table = request.recipe.imatrix
    quants = [artifact for artifact in expected if artifact.uses_imatrix]
    if not quants or table.file:
        return 0
    compensated = [artifact for artifact in quants if artifact.rounding != "ggml"]
    sampled = 0
    if model.kind == "causal" and (table.sample or not table.calibration):
        sampled = table.sampled_tokens or default_tokens(model)
    read = sampled or default_tokens(model)
    if table.calibration and table.calibration.is_file():
        read = sampled + table.calibration.stat().st_size // BYTES_A_TOKEN
    if table.chunks:
        read = min(read, table.chunks * table.chunk_tokens)

    fitted = [artifact for artifact in quants if artifact.mix and artifact.mix.size]
    rounded_weights = 0
    for artifact in compensated:
        infos = compensated_tensors(model, None, tensors_of(expected[artifact]))
        roundings = TRIED_MIXES if artifact in fitted else 1
        rounded_weights += roundings * sum(math.prod(info.shape) for info in infos)
    seconds = calibration_seconds(
        model,
        sampled=sampled_part(sampled),
        read=read,
        rounded_weights=rounded_weights,
        shared_passes=1 + 2 * len(fitted),  # A search's probes take about as long as its pass.
        best_passes=sum(artifact.rounding == "best" for artifact in quants),
    )
    return math.ceil(seconds / request.options.thread_count)


def _planned_checks(
    request: Request, proof: ProofPlan | None, too_large: list[str], *, streamed: bool
) -> dict[str, str]:
    names = [name for name, check in CHECKS.items() if check.always_listed]
    if not proof:
        return dict.fromkeys(names, "Will not run: the file has no tensors.")
    plans = dict.fromkeys(names, "Will run on each file.")
    if streamed:
        plans["loads"] = plans["quality"] = "Will not run: each shard is made and sent alone."
    elif too_large:
        plans["loads"] = plans["quality"] = f"Will not run on {', '.join(too_large)}, for lack of memory."
    if request.checkpoint.reference_file:
        return plans | {"source_outputs": "Will not run: no checkpoint is named beside the GGUF source."}
    if is_installed("torch"):
        return plans | {"source_outputs": proof.description}
    return plans | {"source_outputs": "Will not run: torch is not installed."}

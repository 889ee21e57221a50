"""The gate for a quant whose shards are never on the disk together, so that it cannot be run."""

from collections.abc import Sequence
from pathlib import Path
from typing import cast

from ...formats.mapped import MappedModel
from ...formats.output import Output
from ...formats.report import Check, not_run, of_disk
from ..checks import quality
from ..gate import CHECKS
from ..subject import Resources, Subject
from .tensors import NAME as READ_BACK
from .tensors import compare_tensors, passed_check

NEVER_WHOLE = "its shards were never on the disk together"
NOTE = (
    "The files were made and sent one shard at a time, as the disk was smaller than the model. Each shard "
    "was read back against the source, the headers were checked, and the mapping was proved. "
    "No quant was run."
)
PROJECTOR_NOTE = "The projector was loaded beside the headers of the text model, without its weights."


def checks_not_run(subject: Subject, disk_needed: int) -> list[Check]:
    """All that would run the subject's outputs. They are owed until a disk of that size is at hand."""
    checks = []
    for check in CHECKS.values():
        runs_the_file = check.stage in ("weights", "generation") and check.name != READ_BACK
        if not runs_the_file or not check.applies(subject):
            continue
        for output in subject.built.outputs:
            reason = f"{output.quant} was not run: {NEVER_WHOLE}."
            skipped = not_run(check.name, reason, output.names, of_disk(disk_needed))
            if check.name == quality.NAME:
                skipped = quality.unmeasured(skipped, output.quant, subject.source.recipe.quality)
            checks.append(skipped)
    return checks


def read_back_shard(model: MappedModel, output: Output, shard: Path, resources: Resources) -> Check:
    """A result for this one file. Of the output's other files, only the headers need be there."""
    [check] = compare_tensors(
        model,
        [output],
        lambda *_: NEVER_WHOLE,
        threads=resources.threads,
        kernels=resources.kernels,
        is_ours=True,
        shard=shard,
    )
    summary = check.summary
    if check.status == "passed":
        summary = "Its tensors hold the weights that ggufpress maps from the source."
    return check.model_copy(update={"files": (shard.name,), "summary": summary})


def result_of_shard(checks: Sequence[Check], name: str) -> Check:
    [check] = [check for check in checks if (check.name, check.files) == (READ_BACK, (name,))]
    return check


def with_shards_joined(checks: Sequence[Check], output: Output) -> tuple[Check, ...]:
    """One result of `read_back` for the whole output, in place of one for each of its shards."""
    of_shards = [result_of_shard(checks, name) for name in output.names]
    others = [check for check in checks if check not in of_shards]
    errors = {}
    for check in of_shards:
        if check.status != "passed":
            return (*others, check.model_copy(update={"files": output.names}))
        errors[str(check.figures["in_tensor"])] = cast(float, check.figures["largest_relative_error"])
    return (*others, passed_check(output, errors))

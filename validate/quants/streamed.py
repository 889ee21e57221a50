"""The gate for a quant whose shards are never on the disk together, so that it cannot be run."""

from collections.abc import Sequence
from pathlib import Path
from typing import cast

from ...formats.output import Output
from ...formats.report import Check, not_run, of_disk
from ..checks import quality
from ..gate import CHECKS
from ..subject import Subject
from .tensors import NAME as READ_BACK
from .tensors import compare_tensors, passed_check

NEVER_WHOLE = "its shards were never on the disk together"
NOTE = (
    "The files were made and sent one shard at a time, as the disk was smaller than the model. "
    "Each shard was "
    "read back against the source, the headers were checked, "
    "and the mapping was proved on a part of the model. "
    "No quant was run."
)
PROJECTOR_NOTE = "The projector was loaded beside the headers of the text model, without its weights."


def checks_not_run(subject: Subject, disk_needed: int) -> list[Check]:
    """All that would run the subject's outputs. They are owed until a disk of that size is at hand."""
    checks = []
    for check in CHECKS.values():
        if check.stage in ("weights", "generation") and check.name != READ_BACK and check.applies(subject):
            for output in subject.outputs:
                reason = f"{output.quant} was not run: {NEVER_WHOLE}."
                skipped = not_run(check.name, reason, output.names, of_disk(disk_needed))
                if check.name == quality.NAME:
                    skipped = quality.unmeasured(skipped, output.quant, subject.recipe.quality)
                checks.append(skipped)
    return checks


def read_back_shard(subject: Subject, output: Output, shard: Path) -> Check:
    """Of the output's other files, only the headers need be there."""
    assert subject.model
    [check] = compare_tensors(
        subject.model,
        [output],
        lambda *_: NEVER_WHOLE,
        threads=subject.threads,
        kernels=subject.kernels,
        shard=shard,
    )
    return check


def read_back_of_all(output: Output, of_shards: Sequence[Check]) -> Check:
    """From one result for each of its shards."""
    assert len(of_shards) == len(output.paths)
    errors = {}
    for check in of_shards:
        if check.status != "passed":
            return check
        errors[str(check.figures["in_tensor"])] = cast(float, check.figures["largest_relative_error"])
    return passed_check(output, errors)

"""`check`: judge a source without its weights, and say what a build would take."""

from typing import Unpack

from ..core.errors import system_errors_explained
from ..core.files import scratch_folder
from ..formats.outcomes import Forecast
from ..recipes.table import parse_size
from ..validate.gate import PROOF, WEIGHT_CHECKS, is_installed
from ..validate.mapping.checks import plan_proof
from .blueprint import Blueprint, open_blueprint
from .disk import file_sizes, plan_disk
from .job import open_job
from .options import PathLike, PublishOptions, reject_unknown
from .verdicts import make_report, with_unreached

# What converting takes, whatever the model's size.
CONVERSION_MEMORY = 600 << 20


@system_errors_explained()
def check(source: PathLike, **options: Unpack[PublishOptions]) -> Forecast:
    """A source that cannot be converted raises. If its vocabulary fails, the report says so."""
    reject_unknown(options, PublishOptions)
    job = open_job(source, options)
    with scratch_folder() as scratch, open_blueprint(job, scratch) as blueprint:
        planned, model = blueprint.plan(job.quants), blueprint.model
        disk = plan_disk(blueprint, planned, gated=True)
        max_disk = options.get("max_disk")
        batches = disk.batches(parse_size(max_disk, "--max-disk") if max_disk else None)
        checks = with_unreached(blueprint.judge_vocabulary(), "`check` reads no weights.")
        fitting = [size for size in disk.outputs.values() if size <= job.memory]
        return Forecast(
            source=job.origin,
            architecture=model.architecture if model else None,
            files={name: size for files in planned.values() for name, size in file_sizes(files).items()},
            download=disk.download,
            disk=max(map(disk.peak, batches)),
            smallest_disk=disk.smallest,
            batches=tuple(batches),
            memory=max(CONVERSION_MEMORY, *fitting, plan_proof(model, job.memory).memory if model else 0),
            planned_checks=_planned_checks(
                blueprint, [q for q, size in disk.outputs.items() if size > job.memory]
            ),
            limits=(*(model.limits if model else ()), *(limit for c in checks for limit in c.limits)),
            report=make_report(job.origin.id, (), checks, (*blueprint.gate.notes, *blueprint.notes)),
        )


def _planned_checks(blueprint: Blueprint, too_large: list[str]) -> dict[str, str]:
    if not blueprint.model:
        return dict.fromkeys(WEIGHT_CHECKS, "Will not run: the file has no tensors.")
    plans = dict.fromkeys(WEIGHT_CHECKS, "Will run on each file.")
    if too_large:
        partly = f"Will not run on {', '.join(too_large)}, for lack of memory."
        plans |= {"loads": partly, "quality": partly}
    proof = plan_proof(blueprint.model, blueprint.job.memory).description
    return plans | {PROOF: proof if is_installed("torch") else "Will not run: torch is not installed."}

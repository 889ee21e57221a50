"""Stage: round the tensors that the plan wants compensated, as far as calibration has not done so yet.

One pass of the model serves all quants with the rounding `compensated`, and each with `best` takes its own.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from ...calibrate.rounded_files import EMBEDDINGS
from .calibrate import Statistics
from .plan import Plan, PlannedFile

# By a planned file and a tensor's name, the file that holds the tensor's blocks.
Rounded = Mapping[tuple[Path, str], Path]


def round_tensors(statistics: Statistics, plan: Plan) -> Rounded:
    # The files that share a pass. None stands for every quant whose tensors do not depend on each other.
    passes: dict[str | None, list[PlannedFile]] = defaultdict(list)
    for step in plan.steps:
        for file in step.files:
            passes[file.entry.quant if file.entry.rounding == "best" else None].append(file)

    rounded = {}
    for quant, all_files in passes.items():
        files = [file for file in all_files if file.must_be_written]
        wanted = [info for file in files for info in file.compensated]
        if not wanted:
            continue
        assert statistics.compensation
        if quant:
            paths = statistics.compensation.round_best(wanted, _embeddings_type(all_files))
        else:
            paths = statistics.compensation.round(wanted)
        for file in files:
            for info in file.compensated:
                if info in paths:
                    rounded[file.path, info.name] = paths[info]
    return rounded


def _embeddings_type(files: Sequence[PlannedFile]) -> str | None:
    types = {info.name: info.type for file in files if file.header for info in file.header.tensors}
    return types.get(EMBEDDINGS)

"""Stage: round the tensors that the plan wants compensated, as far as calibration has not done so yet.

One pass of the model serves all quants with the rounding `compensated`, and each with `best` takes its own.
"""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from .calibrate import Statistics
from .plan import Plan, PlannedFile

# By a planned file and a tensor's name, the file that holds the tensor's blocks.
Rounded = Mapping[tuple[Path, str], Path]


def round_tensors(statistics: Statistics, plan: Plan) -> Rounded:
    # The files that share a pass. None stands for every quant whose tensors do not depend on each other.
    passes: dict[str | None, list[PlannedFile]] = defaultdict(list)
    for step in plan.steps:
        for file in step.files:
            if file.must_be_written and file.compensated:
                passes[file.entry.quant if file.entry.rounding == "best" else None].append(file)

    rounded = {}
    for quant, files in passes.items():
        assert statistics.compensation
        run_pass = statistics.compensation.round_best if quant else statistics.compensation.round
        paths = run_pass([info for file in files for info in file.compensated])
        for file in files:
            for info in file.compensated:
                if info in paths:
                    rounded[file.path, info.name] = paths[info]
    return rounded

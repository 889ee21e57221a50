"""Each file loads with its weights, and gives finite results.

A header can be right in every key while llama.cpp still refuses the file, or computes NaN from it. The run is
the one that `quality` measures, so this check costs nothing more.
"""

from collections.abc import Iterator, Mapping, Sequence

from ...formats.output import Output
from ...formats.report import Check, not_run
from ..definition import CheckDefinition
from ..quants.runs import Run, run_outputs

NAME = "loads"


def loads(outputs: Sequence[Output], runs: Mapping[Output, Run]) -> Iterator[Check]:
    for output in outputs:
        run = runs[output]
        if run.failure:
            yield Check(name=NAME, status="failed", summary=run.failure, files=output.names, effect="weights")
        elif run.evaluation:
            tokens = run.evaluation.tokens
            summary = f"{output.quant} loads with its weights and gives finite results on {tokens:,} tokens."
            yield Check(
                name=NAME, status="passed", summary=summary, files=output.names, figures={"tokens": tokens}
            )
        else:
            yield not_run(NAME, run.unmeasured, output.names, run.shortage)


CHECK = CheckDefinition(
    name=NAME,
    stage="weights",
    order=1,
    revision=3,
    run=lambda subject, work: loads(subject.built.outputs, work.get(run_outputs)),
    needed_to_publish=True,
    always_listed=True,
)

"""Each file loads with its weights, and gives finite results."""

from collections.abc import Iterator

from ...formats.report import Check, not_run
from ..definition import CheckDefinition
from ..quants.runs import run_outputs
from ..subject import Subject

NAME = "loads"


def loads(subject: Subject) -> Iterator[Check]:
    for output in subject.outputs:
        run = subject.shared(run_outputs)[output]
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
    name=NAME, stage="weights", order=1, revision=3, run=loads, needed_to_publish=True, always_listed=True
)

"""Every stored row is a quantization of the mapped one. Only this finds small damage."""

from collections.abc import Iterator

from ...formats.report import Check, not_run
from ..definition import CheckDefinition
from ..quants.runs import UNMAPPED, compared_tensors
from ..subject import Subject

NAME = "read_back"


def read_back(subject: Subject) -> Iterator[Check]:
    compared = subject.shared(compared_tensors)
    for output in subject.outputs:
        if output.damage:
            yield Check(
                name=NAME, status="failed", summary=output.damage, files=output.names, effect="weights"
            )
        else:
            yield compared.get(output) or not_run(NAME, UNMAPPED, output.names)


CHECK = CheckDefinition(
    name=NAME, stage="weights", order=2, revision=2, in_each_runtime=False, run=read_back, always_listed=True
)

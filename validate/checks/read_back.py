"""Every stored row is a quantization of the row that ggufpress maps from the source.

Two swapped rows or a block of zeros hardly move a model's KL on a short text, and still spoil some of its
answers. Only decoding every tensor finds damage that small. `quants/tensors.py` does the comparing.
"""

from collections.abc import Iterator, Mapping, Sequence

from ...formats.output import Output
from ...formats.report import Check, not_run
from ..definition import CheckDefinition
from ..quants.runs import UNMAPPED, compared_tensors

NAME = "read_back"


def read_back(outputs: Sequence[Output], compared: Mapping[Output, Check]) -> Iterator[Check]:
    for output in outputs:
        if output.damage:
            yield Check(
                name=NAME, status="failed", summary=output.damage, files=output.names, effect="weights"
            )
        else:
            yield compared.get(output) or not_run(NAME, UNMAPPED, output.names)


CHECK = CheckDefinition(
    name=NAME,
    stage="weights",
    order=2,
    revision=3,
    in_each_runtime=False,
    run=lambda subject, work: read_back(subject.built.outputs, work.get(compared_tensors)),
    always_listed=True,
)

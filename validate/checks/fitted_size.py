"""A quant that was fitted to a size is no larger than that, with its headers and over all its shards."""

from collections.abc import Iterator

from ...formats.header import encode_header
from ...formats.report import Check
from ..definition import CheckDefinition
from ..subject import Subject

NAME = "fitted_size"


def fitted_size(subject: Subject) -> Iterator[Check]:
    for output in subject.outputs:
        allowed = subject.recipe.size_of_mix(output.quant)
        if not isinstance(allowed, int):
            continue
        size = sum(len(encode_header(header)) + header.data_size for header in output.headers)
        yield Check(
            name=NAME,
            status="passed" if size <= allowed else "failed",
            summary=f"{output.quant} has {size:,} bytes, and may have {allowed:,}.",
            files=output.names,
        )


CHECK = CheckDefinition(
    name=NAME, stage="header", order=9, revision=1, in_each_runtime=False, run=fitted_size
)

"""A quant that was fitted to a size is no larger than that, with its headers and over all its shards.

The search for types works with an estimate of the header's size. This check holds the finished files to the
size that the user asked for, since that may be all the memory that they have.
"""

from collections.abc import Iterator, Sequence

from ...formats.header import encode_header
from ...formats.output import Output
from ...formats.report import Check
from ...recipes.schema import Recipe
from ..definition import CheckDefinition

NAME = "fitted_size"


def fitted_size(recipe: Recipe, outputs: Sequence[Output]) -> Iterator[Check]:
    for output in outputs:
        allowed = recipe.size_of_mix(output.quant)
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
    name=NAME,
    stage="header",
    order=9,
    revision=1,
    in_each_runtime=False,
    run=lambda subject, _: fitted_size(subject.source.recipe, subject.built.outputs),
)

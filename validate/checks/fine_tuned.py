"""A file of a fine-tune is nearer to the fine-tune than to its base.

Training may move the weights by far less than rounding does, so no single weight tells the two apart, and at
a few bits no KL does. But rounding errors point nowhere in particular. Over a million weights, they cancel
along the direction in which training moved, and what is left says where on that way the file lies.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ...convert.mapping.families import map_model
from ...convert.quantize.coverage import some_names
from ...core.errors import GgufpressError
from ...core.events import step
from ...formats.mapped import MappedModel, MappedTensor
from ...formats.output import Output, StoredTensor
from ...formats.report import Check, not_run
from ...runtime import ggml
from ...runtime.ggml import Floats
from ..definition import CheckDefinition
from ..mapping.fused import fused_like
from ..quants.bounds import TINY, TYPICAL_ERROR
from ..quants.compensation import decoded_rows
from ..subject import Source

NAME = "fine_tuned"
# In standard errors. Rows are rounded independently.
SIGNIFICANT = 5
# Of a base that is not downloaded, so many matrices are read from the Hub.
FEW_TENSORS = 24


@dataclass(frozen=True)
class Place:
    """Sums over rows. Their `share` is 0 for the fine-tune's weights, and 1 for the base's."""

    along: float
    length: float
    variance: float

    @property
    def share(self) -> float:
        return self.along / self.length

    @property
    def is_nearer_to_base(self) -> bool:
        return self.share - SIGNIFICANT * math.sqrt(self.variance) / self.length > 0.5


def fine_tuned(source: Source, outputs: Sequence[Output], *, is_ours: bool) -> list[Check]:
    base_files = source.base or source.named_base
    readable = [output for output in outputs if not output.damage]
    assert source.model and base_files
    places: dict[Output, dict[str, Place]] = {output: {} for output in readable}
    names = {name for output in readable for name in output.tensors}
    try:
        untrained = source.model.base() if source.model.base else map_model(base_files)
        pairs = list(_matrices(fused_like(source.model, names), fused_like(untrained, names)))
        if not source.base:
            pairs = pairs[:: max(1, len(pairs) // FEW_TENSORS)]
        with step("Comparing with the base of the fine-tune"):
            for tuned, base in pairs:
                _add_places(places, tuned, base)
    except GgufpressError as error:
        unread = [not_run(NAME, f"The base cannot be read. {error.cause}", each.names) for each in readable]
        if source.base and not is_ours:  # The user named it, so that this very comparison would be made.
            return [check.model_copy(update={"status": "failed"}) for check in unread]
        return unread
    return [_verdict(output, found) for output, found in places.items()]


def _matrices(tuned: MappedModel, base: MappedModel) -> Iterator[tuple[MappedTensor, MappedTensor]]:
    old = {tensor.name: tensor for tensor in base.tensors}
    for tensor in tuned.tensors:
        if len(tensor.shape) > 1 and tensor.name in old and old[tensor.name].shape == tensor.shape:
            yield tensor, old[tensor.name]


def _add_places(places: dict[Output, dict[str, Place]], tuned: MappedTensor, base: MappedTensor) -> None:
    span = next(tuned.chunks())
    weights = ggml.widen(tuned.read(*span))
    way_back = ggml.widen(base.read(*span)) - weights
    if not way_back.any():
        return
    # Small types shrink each row a little, and so may training.
    way_back -= (
        weights * (np.vecdot(way_back, weights) / np.maximum(np.vecdot(weights, weights), TINY))[:, None]
    )
    for output, found in places.items():
        stored = output.tensors.get(tuned.name)
        if stored and _can_be_read(stored, tuned):
            found[tuned.name] = _place(decoded_rows(stored, *span) - weights, way_back)


def _can_be_read(stored: StoredTensor, tuned: MappedTensor) -> bool:
    """`read_back` fails a file for the others."""
    return stored.has_shape(tuned.shape) and stored.info.type in ("F32", *TYPICAL_ERROR)


def _place(errors: Floats, way_back: Floats) -> Place:
    along, lengths = (np.vecdot(rows, way_back, dtype=np.float64) for rows in (errors, way_back))
    length = float(lengths.sum() + TINY)
    return Place(float(along.sum()), length, float(np.square(along - lengths * along.sum() / length).sum()))


def _verdict(output: Output, places: dict[str, Place]) -> Check:
    if not places:
        return not_run(NAME, "No matrix of the base has the same shape and other values.", output.names)
    whole = Place(*(sum(getattr(place, part) for place in places.values()) for part in Place.__annotations__))
    wrong = [name for name, place in places.items() if place.is_nearer_to_base]
    figures = {"share_of_base": round(whole.share, 3) if math.isfinite(whole.share) else None}
    if wrong or whole.is_nearer_to_base:
        where = "Its weights are" if whole.is_nearer_to_base else f"In {some_names(wrong)}, it is"
        summary = (
            f"{output.quant} is not the fine-tune. {where} nearer to the base. It was made from the base, "
            "or the training is lost in rounding to these types."
        )
        return Check(
            name=NAME, status="failed", summary=summary, files=output.names, figures=figures, effect="weights"
        )
    summary = f"In {len(places):,} matrices that training changed, {output.quant} is no nearer to the base."
    return Check(name=NAME, status="passed", summary=summary, files=output.names, figures=figures)


CHECK = CheckDefinition(
    name=NAME,
    stage="weights",
    order=4,
    revision=1,
    in_each_runtime=False,
    run=lambda subject, _: fine_tuned(subject.source, subject.built.outputs, is_ours=subject.built.planned),
    applies=lambda subject: subject.source.model and (subject.source.base or subject.source.named_base),
)

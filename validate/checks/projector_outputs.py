"""The projector gives, in libmtmd, the image features that transformers gives.

Two things can differ: the weights, and the way in which an image is resized. The first trial uses an image of
a size that neither side resizes, so it judges the weights alone, and must pass. Its bound comes from
the source, whose tower also runs with as much noise as rounding adds. Further trials use other
shapes. A difference there is llama.cpp's own, and `image_answers` measures its effect.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
from pydantic import JsonValue

from ...convert.checkpoint.images import image_settings
from ...core.child import ChildFailed
from ...core.errors import SourceError
from ...core.events import step
from ...core.source import SourceFiles
from ...formats.header import Metadata
from ...formats.output import Output
from ...formats.report import Check, Example, Limit, not_run
from ...reference.vision import Expected, expected
from ...runtime.vision import Encoded, Multimodal, find_multimodal
from ..definition import CheckDefinition
from ..limits.jobs import IMAGE_PREPROCESSING, IMAGE_TOKENS
from ..pictures import picture
from ..projectors import NO_LIBRARY, are_as_long, cosine_bound, mean_cosine, rounding_of, side_by_side
from ..subject import Built, Resources, Source

NAME = "projector_outputs"
# Width and height. Towers that take any size leave the first alone, Gemma 4 the second, and
# Inkling 2 the third.
WHOLE_PATCHES = ((448, 448), (960, 672), (480, 440))
LARGEST_TOKEN = 64
OTHER_SHAPES = ((400, 300), (250, 610))
ROW_END = "v.token_embd.img_break"

Size = tuple[int, int]


@dataclass(frozen=True)
class Trial:
    """`cosine` is the mean over the image's tokens, or None if their numbers differ.

    `noisy_cosine` is the source's own under noise, if that was measured.
    """

    size: Size
    source: Expected
    runtime: Encoded
    cosine: float | None
    noisy_cosine: float = -1

    @property
    def text(self) -> str:
        counts = f"{len(self.runtime.rows)} tokens in place of {len(self.source.rows)}"
        return (
            f"{counts if self.cosine is None else f'a cosine of {self.cosine:.6g}'} at "
            f"{self.size[0]}x{self.size[1]}"
        )

    @property
    def length_ratio(self) -> float:
        return float(np.linalg.norm(self.runtime.rows) / np.linalg.norm(self.source.rows))

    def bound(self, loosest: float) -> float:
        return cosine_bound(loosest, self.noisy_cosine)

    def is_close(self, bound: float) -> bool:
        return (
            self.cosine is not None
            and self.cosine > bound
            and are_as_long(self.source.rows, self.runtime.rows)
        )


def projector_outputs(source: Source, built: Built, resources: Resources) -> list[Check]:
    assert built.projector
    names = (built.projector.name,)
    multimodal = find_multimodal()
    if not multimodal:
        return [not_run(NAME, NO_LIBRARY, names).model_copy(update={"needs": "llama-server"})]
    projector = Output("mmproj", (built.projector,))
    bound, noise = rounding_of(projector)
    try:
        with (
            step("Proving the projector against transformers"),
            _trials(source, built.metadata, resources, multimodal, projector) as attempt,
        ):
            natives = []
            for size in _native_sizes(source.files):
                natives.append(attempt(size, noise))
                if natives[-1].is_close(natives[-1].bound(bound)):
                    return [
                        _verdict(natives[-1], [attempt(shape, 0) for shape in OTHER_SHAPES], bound, names)
                    ]
        best = max(natives, key=lambda trial: trial.cosine or -1)
        summary = (
            f"In {multimodal.runtime.name}, the projector gives {best.text} against transformers, and rows "
            f"{best.length_ratio:.3g} times as long. A right one is over {best.bound(bound)}, "
            "with rows as long."
        )
    except SourceError as error:
        return [not_run(NAME, error.cause, names)]
    except ChildFailed as failure:
        summary = f"libmtmd does not run the projector: {failure.cause}"
    return [Check(name=NAME, status="failed", summary=summary, files=names, effect="weights")]


def _native_sizes(files: SourceFiles) -> list[Size]:
    settings = image_settings(files)
    size = settings.get("crop_size") or settings.get("size")
    # Inkling 2 gives the size of one token here, which would try no positions.
    if isinstance(size, dict) and min(size.get("width") or 0, size.get("height") or 0) > LARGEST_TOKEN:
        return [(size["width"], size["height"]), *WHOLE_PATCHES]
    first = WHOLE_PATCHES["max_soft_tokens" in settings]
    return list(dict.fromkeys([first, *WHOLE_PATCHES]))


def _verdict(native: Trial, others: Sequence[Trial], bound: float, names: tuple[str, ...]) -> Check:
    summary, limits = (
        f"The projector gives {native.text} against transformers.",
        [],
    )
    differing = [trial.text for trial in others if not trial.is_close(bound)]
    if differing:
        description = f"{IMAGE_PREPROCESSING.description} That gives {' and '.join(differing)}."
        limits.append(Limit(name=IMAGE_PREPROCESSING.name, description=description))
    ours = (native.runtime.before, native.runtime.after)
    if native.source.sides is None:
        summary += (
            " The ids around an image were not compared, "
            "for lack of a template or a processor that runs here."
        )
    elif native.source.sides != ours:
        source_ids, runtime_ids = (
            (*before[-3:], *after[:3]) for before, after in (native.source.sides, ours)
        )
        example = Example(text="an image in a chat", source_ids=source_ids, runtime_ids=runtime_ids)
        limits.append(Limit(name=IMAGE_TOKENS.name, description=IMAGE_TOKENS.description, example=example))
    figures: dict[str, JsonValue] = {
        "cosine": native.cosine,
        "bound": native.bound(bound),
        "other_shapes": [trial.cosine for trial in others],
    }
    return Check(
        name=NAME,
        status="limited" if limits else "passed",
        summary=summary,
        files=names,
        figures=figures,
        limits=tuple(limits),
    )


@contextmanager
def _trials(
    source: Source, metadata: Metadata, resources: Resources, multimodal: Multimodal, projector: Output
) -> Iterator[Callable[[Size, float], Trial]]:
    with side_by_side(source, metadata, resources, multimodal, projector) as sides:

        def attempt(size: Size, noise: float) -> Trial:
            image = picture(*size)
            try:
                wanted = sides.in_source(expected, image)
            except ChildFailed as failure:
                raise SourceError(
                    f"transformers cannot run the source's vision tower. {failure.cause}"
                ) from None
            encoded = sides.in_runtime(wanted.text, image)
            row_end = projector.tensors.get(ROW_END)
            if row_end:  # The source's text model adds these itself.
                is_patch = (encoded.rows != np.frombuffer(row_end.read(0, 1), np.float32)).any(axis=1)
                encoded = replace(encoded, rows=encoded.rows[is_patch])
            alike = encoded.rows.shape == wanted.rows.shape
            cosine = mean_cosine(wanted.rows, encoded.rows) if alike else None
            if not noise or not alike:
                return Trial(size, wanted, encoded, cosine)
            noisy = sides.in_source(expected, image, noise)
            return Trial(size, wanted, encoded, cosine, mean_cosine(wanted.rows, noisy.rows))

        yield attempt


CHECK = CheckDefinition(
    name=NAME,
    stage="vision",
    order=1,
    revision=3,
    in_each_runtime=False,
    needs_checkpoint=True,
    run=lambda subject, _: projector_outputs(subject.source, subject.built, subject.resources),
    applies=lambda subject: subject.built.takes_images and subject.source.model,
    needs=("torch",),
    also_needs=("llama-server",),
    needed_to_publish=True,
    leave_out="--text-only",
)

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

from ...convert.mapping.vision import image_settings
from ...convert.quantize.plan import Mix, plan_types
from ...convert.script.staging import write_settings
from ...core.child import ChildFailed
from ...core.errors import SourceError
from ...core.events import step
from ...core.files import scratch_folder
from ...core.source import SourceFiles
from ...formats.header import Header, Metadata
from ...formats.output import Output, write_header_only
from ...formats.report import Check, Example, Limit, not_run
from ...measure.metrics import cosines
from ...reference.checkpoint import read_checkpoint, reference_child
from ...reference.vision import Expected, expected
from ...runtime.choice import using
from ...runtime.ggml import Floats
from ...runtime.library import runtime_child
from ...runtime.vision import EncodedImage, Multimodal, encode_image, find_multimodal
from ..definition import CheckDefinition
from ..limits.jobs import IMAGE_PREPROCESSING, IMAGE_TOKENS
from ..pictures import picture
from ..quants.bounds import TYPICAL_ERROR
from ..subject import Built, Resources, Source

NAME = "projector_outputs"
MIN_COSINE, MIN_COSINE_IN_8_BITS = 0.999, 0.995
# A projector may lose so many times what the source does under noise as from BF16, or from its own 8 bits.
NOISE_MARGIN = 3
MAX_LENGTH_ERROR = 0.02
# Width and height. Towers that take any size leave the first alone, and Gemma 4 the second.
WHOLE_PATCHES = ((448, 448), (960, 672))
OTHER_SHAPES = ((400, 300), (250, 610))
ROW_END = "v.token_embd.img_break"
NO_LIBRARY = "No libmtmd was found. It comes with llama-server, which `make publish-RECIPE` builds."

Size = tuple[int, int]


@dataclass(frozen=True)
class Trial:
    """`cosine` is the mean over the image's tokens, or None if their numbers differ.

    `noisy_cosine` is the source's own under noise, if that was measured.
    """

    size: Size
    source: Expected
    runtime: EncodedImage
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
        return round(max(loosest, 1 - NOISE_MARGIN * (1 - self.noisy_cosine)), 7)

    def is_close(self, bound: float) -> bool:
        return (
            self.cosine is not None and self.cosine > bound and abs(self.length_ratio - 1) < MAX_LENGTH_ERROR
        )


def projector_outputs(source: Source, built: Built, resources: Resources) -> list[Check]:
    assert built.projector
    names = (built.projector.name,)
    multimodal = find_multimodal()
    if not multimodal:
        return [not_run(NAME, NO_LIBRARY, names).model_copy(update={"needs": "llama-server"})]
    projector = Output("mmproj", (built.projector,))
    in_8_bits = any(tensor.info.type in ("Q8_0", "BF16") for tensor in projector.tensors.values())
    bound = MIN_COSINE_IN_8_BITS if in_8_bits else MIN_COSINE
    noise = TYPICAL_ERROR["Q8_0" if in_8_bits else "BF16"]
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
    if isinstance(size, dict) and size.get("width") and size.get("height"):
        return [(size["width"], size["height"]), *WHOLE_PATCHES]
    return list(WHOLE_PATCHES[::-1] if "max_soft_tokens" in settings else WHOLE_PATCHES)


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
    files, model = source.files, source.model
    assert model
    checkpoint = read_checkpoint(model.kind, files)
    with (
        scratch_folder(resources.scratch) as folder,
        reference_child(files) as reference,
        using(multimodal.runtime),
        runtime_child() as runtime,
    ):
        write_settings(files, folder / "settings")
        # libmtmd needs the text model's vocabulary and width, and none of its weights.
        write_header_only(
            folder / "text.gguf", Header(metadata, plan_types(model, [Mix("Q8_0", "Q8_0")])["Q8_0"])
        )

        def attempt(size: Size, noise: float) -> Trial:
            image = picture(*size)
            try:
                wanted = reference.call(expected, checkpoint, folder / "settings", image)
            except ChildFailed as failure:
                raise SourceError(
                    f"transformers cannot run the source's vision tower. {failure.cause}"
                ) from None
            encoded = runtime.call(
                encode_image,
                multimodal,
                folder / "text.gguf",
                projector.paths[0],
                wanted.text,
                image,
                resources.threads,
            )
            row_end = projector.tensors.get(ROW_END)
            if row_end:  # The source's text model adds these itself.
                is_patch = (encoded.rows != np.frombuffer(row_end.read(0, 1), np.float32)).any(axis=1)
                encoded = replace(encoded, rows=encoded.rows[is_patch])
            alike = encoded.rows.shape == wanted.rows.shape
            cosine = _mean_cosine(wanted.rows, encoded.rows) if alike else None
            if not noise or not alike:
                return Trial(size, wanted, encoded, cosine)
            noisy = reference.call(expected, checkpoint, folder / "settings", image, noise)
            return Trial(size, wanted, encoded, cosine, _mean_cosine(wanted.rows, noisy.rows))

        yield attempt


def _mean_cosine(expected: Floats, found: Floats) -> float:
    return round(
        float(np.nan_to_num(cosines(expected.astype(np.float64), found.astype(np.float64))).mean()), 7
    )


CHECK = CheckDefinition(
    name=NAME,
    stage="vision",
    order=1,
    revision=3,
    in_each_runtime=False,
    run=lambda subject, _: projector_outputs(subject.source, subject.built, subject.resources),
    applies=lambda subject: subject.built.projector and subject.source.model,
    needs=("torch",),
    also_needs=("llama-server",),
    needed_to_publish=True,
    leave_out="--text-only",
)

"""A projector in libmtmd beside its source in transformers, and how close the two must be."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..convert.quantize.plan import Mix, plan_types
from ..convert.script.staging import write_settings
from ..core.files import scratch_folder
from ..formats.header import Header, Metadata
from ..formats.output import Output, write_header_only
from ..measure.metrics import cosines
from ..reference.checkpoint import read_checkpoint, reference_child
from ..runtime.choice import using
from ..runtime.ggml import Floats
from ..runtime.library import runtime_child
from ..runtime.vision import Encoded, Multimodal, encode_media
from .quants.bounds import TYPICAL_ERROR
from .subject import Resources, Source

MIN_COSINE, MIN_COSINE_IN_8_BITS = 0.999, 0.995
# A projector may lose so many times what the source does under noise as from BF16, or from its own 8 bits.
NOISE_MARGIN = 3
MAX_LENGTH_ERROR = 0.02
NO_LIBRARY = "No libmtmd was found. It comes with llama-server, which `make publish-RECIPE` builds."


@dataclass(frozen=True)
class Sides:
    """`in_source` calls a function of the reference, which first gets the checkpoint and its settings."""

    in_source: Callable[..., Any]
    in_runtime: Callable[[str, Any], Encoded]


@contextmanager
def side_by_side(
    source: Source, metadata: Metadata, resources: Resources, multimodal: Multimodal, projector: Output
) -> Iterator[Sides]:
    files, model = source.files, source.model
    assert model
    checkpoint = read_checkpoint(model.kind, files)
    with (
        scratch_folder(resources.scratch) as folder,
        reference_child(files) as reference,
        using(multimodal.runtime),
        runtime_child() as runtime,
    ):
        settings, text_model = folder / "settings", folder / "text.gguf"
        write_settings(files, settings)
        # libmtmd needs the text model's vocabulary and width, and none of its weights.
        write_header_only(text_model, Header(metadata, plan_types(model, [Mix("Q8_0", "Q8_0")])["Q8_0"]))
        loaded = (multimodal, text_model, projector.paths[0])
        yield Sides(
            lambda function, *arguments: reference.call(function, checkpoint, settings, *arguments),
            lambda text, media: runtime.call(encode_media, *loaded, text, media, resources.threads),
        )


def rounding_of(projector: Output) -> tuple[float, float]:
    """The lowest cosine that is ever allowed, and the noise under which the source sets a higher one."""
    if any(tensor.info.type in ("Q8_0", "BF16") for tensor in projector.tensors.values()):
        return MIN_COSINE_IN_8_BITS, TYPICAL_ERROR["Q8_0"]
    return MIN_COSINE, TYPICAL_ERROR["BF16"]


def cosine_bound(loosest: float, noisy_cosine: float) -> float:
    return round(max(loosest, 1 - NOISE_MARGIN * (1 - noisy_cosine)), 7)


def mean_cosine(expected: Floats, found: Floats) -> float:
    by_row = cosines(expected.astype(np.float64), found.astype(np.float64))
    return round(float(np.nan_to_num(by_row).mean()), 7)


def are_as_long(expected: Floats, found: Floats) -> bool:
    return bool(abs(np.linalg.norm(found) / np.linalg.norm(expected) - 1) < MAX_LENGTH_ERROR)

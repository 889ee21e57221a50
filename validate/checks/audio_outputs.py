"""The projector gives, in libmtmd, the features of a sound that transformers gives.

The first trial fills the encoder's 30 seconds with speech, so it judges the weights alone, and must pass. The
second is one sentence, which llama.cpp may pad or frame otherwise than the source. The source's text model
then reads both sides' features, and the KL on the sentence's own words says what that does to an answer.
"""

from dataclasses import replace

import numpy as np

from ...core.child import ChildFailed
from ...core.errors import SourceError
from ...core.events import step
from ...formats.output import Output
from ...formats.projector import AFTER_SOUND, BEFORE_SOUND
from ...formats.report import Check, Limit, not_run
from ...measure.metrics import log_softmax, perplexity, predicts_prose
from ...reference import audio
from ...reference.vision import Expected
from ...runtime.ggml import Floats
from ...runtime.vision import Encoded, find_multimodal
from ..definition import CheckDefinition
from ..effects import MATERIAL_KL
from ..limits.jobs import AUDIO_PREPARATION
from ..projectors import NO_LIBRARY, Sides, are_as_long, cosine_bound, mean_cosine, rounding_of, side_by_side
from ..speech import SAMPLES_A_SECOND, WORDS, speech
from ..subject import Built, Resources, Source

NAME = "audio_outputs"
WINDOW_SECONDS = 30


def audio_outputs(source: Source, built: Built, resources: Resources) -> list[Check]:
    assert built.projector
    names, multimodal = (built.projector.name,), find_multimodal()
    if not multimodal:
        return [not_run(NAME, NO_LIBRARY, names).model_copy(update={"needs": "llama-server"})]
    projector = Output("mmproj", (built.projector,))
    try:
        with (
            step("Proving the projector against transformers"),
            side_by_side(source, built.metadata, resources, multimodal, projector) as sides,
        ):
            check = _of_weights(sides, projector)
            if check.status == "passed" and (limit := _limit(sides, projector)):
                check = check.model_copy(update={"status": "limited", "limits": (limit,)})
    except SourceError as error:
        return [not_run(NAME, error.cause, names)]
    except ChildFailed as failure:
        summary = f"libmtmd does not run the projector: {failure.cause}"
        check = Check(name=NAME, status="failed", summary=summary, effect="weights")
    return [check.model_copy(update={"files": names})]


def _of_weights(sides: Sides, projector: Output) -> Check:
    sound = np.resize(speech(), WINDOW_SECONDS * SAMPLES_A_SECOND)
    loosest, noise = rounding_of(projector)
    wanted = _expected(sides, sound)
    # libmtmd may follow a full window with a silent one.
    found = _without_marks(sides.in_runtime(wanted.text, sound), projector).rows[: len(wanted.rows)]
    if found.shape != wanted.rows.shape:
        summary = (
            f"The projector gives {len(found)} tokens for {WINDOW_SECONDS} seconds, not {len(wanted.rows)}."
        )
        return Check(name=NAME, status="failed", summary=summary, effect="weights")
    cosine = mean_cosine(wanted.rows, found)
    bound = cosine_bound(loosest, mean_cosine(wanted.rows, _expected(sides, sound, noise).rows))
    summary = f"On speech, the projector gives a cosine of {cosine:.6g} against transformers."
    check = Check(name=NAME, status="passed", summary=summary, figures={"cosine": cosine, "bound": bound})
    if cosine > bound and are_as_long(wanted.rows, found):
        return check
    summary += f" A right one is over {bound}, with rows as long as the source's."
    return check.model_copy(update={"status": "failed", "summary": summary, "effect": "weights"})


def _limit(sides: Sides, projector: Output) -> Limit | None:
    wanted = _expected(sides, speech())
    served = sides.in_runtime(wanted.text, speech())
    bare = _without_marks(served, projector)
    ids = served.before, served.after
    is_alike = served.rows.shape == wanted.rows.shape and wanted.sides in (None, ids)
    if is_alike and mean_cosine(wanted.rows, served.rows) > rounding_of(projector)[0]:
        return None
    own = Encoded(*wanted.sides, wanted.rows) if wanted.sides else replace(bare, rows=wanted.rows)
    (words, expected), (_, found) = (
        sides.in_source(audio.word_logits, each, WORDS) for each in (own, served)
    )
    expected, found = log_softmax(expected), log_softmax(found)
    kl = float((np.exp(expected) * (expected - found)).sum(axis=1).mean())
    is_trained = predicts_prose(perplexity(expected[np.arange(len(words)), words]), expected.shape[1])
    description = (
        f"{AUDIO_PREPARATION.description} One sentence becomes {len(served.rows)} tokens of sound, where the "
        f"source has {len(wanted.rows)}. Its transcript moves by a mean KL of {kl:.2g}."
    )
    is_material = is_trained and not kl <= MATERIAL_KL
    return Limit(name=AUDIO_PREPARATION.name, description=description, ordinary=True, material=is_material)


def _expected(sides: Sides, sound: Floats, noise: float = 0) -> Expected:
    try:
        expected: Expected = sides.in_source(audio.expected, sound, SAMPLES_A_SECOND, noise)
    except ChildFailed as failure:
        raise SourceError(f"transformers cannot run the source's audio encoder. {failure.cause}") from None
    return expected


def _without_marks(encoded: Encoded, projector: Output) -> Encoded:
    rows = encoded.rows
    for mark in filter(None, map(projector.tensors.get, (BEFORE_SOUND, AFTER_SOUND))):
        rows = rows[(rows != np.frombuffer(mark.read(0, 1), np.float32)).any(axis=1)]
    return replace(encoded, rows=rows)


CHECK = CheckDefinition(
    name=NAME,
    stage="vision",
    order=2,
    revision=1,
    in_each_runtime=False,
    needs_checkpoint=True,
    run=lambda subject, _: audio_outputs(subject.source, subject.built, subject.resources),
    applies=lambda subject: subject.built.takes_sound and subject.source.model,
    needs=("torch",),
    also_needs=("llama-server",),
    needed_to_publish=True,
    leave_out="--leave-out audio",
)

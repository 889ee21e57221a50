"""Where llama.cpp prepares an image otherwise than the source, this measures what that does to the answer.

`projector_outputs` may find that llama.cpp resizes images in another way, or puts other ids around them. That
alone does not say whether a user would notice. So llama-server describes two pictures, transformers scores
the same answers, and the KL between them, less the quant's own, decides.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from ...convert.script.staging import write_settings
from ...core.child import ChildFailed
from ...core.events import step
from ...core.files import scratch_folder
from ...formats.mapped import MappedModel
from ...formats.output import Output
from ...formats.report import Check, not_run
from ...measure.metrics import log_softmax
from ...reference.checkpoint import read_checkpoint, reference_child
from ...reference.vision import answer_logits
from ...runtime.ggml import Floats
from ...runtime.server import MODEL_SECONDS, Refusal, find_server, running_server
from ..definition import CheckDefinition
from ..effects import ANSWER_TOKENS, MATERIAL_KL, is_untrained
from ..pictures import Pixels, as_base64, shapes
from ..serving import context_of, largest_runnable
from ..subject import Built, Resources, Results, Source
from .projector_outputs import OTHER_SHAPES

NAME = "image_answers"
QUESTION = "Describe this picture."
CONTEXT, LIKELIEST_TOKENS = 8192, 20

Steps = Sequence[Mapping[str, Any]]


def image_answers(source: Source, built: Built, resources: Resources, results: Results) -> list[Check]:
    proof = results.latest("projector_outputs")
    model = source.model
    projector = built.projector
    assert proof and model and projector
    names = (projector.name,)
    if is_untrained(source.model, results):
        return []
    output = largest_runnable(built.outputs, resources.memory, results, NAME)
    if isinstance(output, Check):
        return [output.model_copy(update={"files": names})]
    images = [shapes(*size) for size in OTHER_SHAPES]
    try:
        with step("Asking about pictures"):
            kl = fmean(
                _divergences(source, resources.scratch, images, _served_answers(built, output, images))
            )
    except ChildFailed as failure:
        return [not_run(NAME, f"The answers to a picture could not be compared. {failure.cause}", names)]
    # The quant moves any answer by this much, with a picture or without.
    of_quant = [
        c.figures.get("kl", 0) for c in results.earlier if c.name == "quality" and c.files == output.names
    ]
    added = max(0.0, kl - float(str(of_quant[-1] if of_quant else 0)))
    effect = f"Answers about a picture move by a mean KL of {added:.2g}, beyond the quant's own."
    is_material = not added <= MATERIAL_KL
    limits = tuple(
        limit.model_copy(
            update={"description": f"{limit.description} {effect}", "ordinary": True, "material": is_material}
        )
        for limit in proof.limits
    )
    figures: dict[str, Any] = {"quant": output.quant, "kl": float(f"{kl:.2g}")}
    return [Check(name=NAME, status="limited", summary=effect, files=names, figures=figures, limits=limits)]


def _served_answers(built: Built, output: Output, images: Sequence[Pixels]) -> list[Steps]:
    """For each image, the tokens of a greedy answer, each with its likeliest rivals."""
    program = find_server()
    answers = []
    assert program and built.projector
    options = ("--mmproj", str(built.projector.absolute()), "--ctx-size", str(context_of(output, CONTEXT)))
    settings = {
        "temperature": 0,
        "max_tokens": ANSWER_TOKENS,
        "logprobs": True,
        "top_logprobs": LIKELIEST_TOKENS,
    }
    with running_server(program, output.paths[0], *options) as server:
        for image in images:
            shown = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{as_base64(image)}"}}
            messages = [{"role": "user", "content": [shown, {"type": "text", "text": QUESTION}]}]
            reply = server.request("/v1/chat/completions", {"messages": messages, **settings}, MODEL_SECONDS)
            if isinstance(reply, Refusal):
                raise ChildFailed(reply.last_line)
            answers.append(reply["choices"][0]["logprobs"]["content"])
    return answers


def _divergences(
    source: Source, scratch: Path, images: Sequence[Pixels], answers: Sequence[Steps]
) -> list[float]:
    assert source.model
    checkpoint = read_checkpoint(source.model.kind, source.files)
    found = []
    with scratch_folder(scratch) as folder, reference_child(source.files) as child:
        write_settings(source.files, folder)
        for image, steps in zip(images, answers, strict=True):
            rows = child.call(
                answer_logits, checkpoint, folder, image, QUESTION, [each["id"] for each in steps]
            )
            found += [_divergence(row, each) for row, each in zip(log_softmax(rows), steps, strict=True)]
    return found


def _divergence(expected: Floats, served: Mapping[str, Any]) -> float:
    """The server gives only its likeliest tokens, so all others count as one."""
    rivals = served["top_logprobs"]
    chances = np.exp([[expected[rival["id"]], rival["logprob"]] for rival in rivals]).T
    source, runtime = (np.maximum([*side, 1 - side.sum()], 1e-9) for side in chances)
    return float(np.sum(source * np.log(source / runtime)))


def _is_prepared_otherwise(model: MappedModel | None, built: Built, results: Results) -> bool:
    proof = results.latest("projector_outputs")
    return bool(built.projector and model and proof and proof.limits)


CHECK = CheckDefinition(
    name=NAME,
    stage="projector",
    order=2,
    revision=1,
    needs_checkpoint=True,
    run=lambda subject, _: image_answers(subject.source, subject.built, subject.resources, subject.results),
    applies=lambda subject: _is_prepared_otherwise(subject.source.model, subject.built, subject.results),
    needs=("torch", "llama-server"),
    needed_to_publish=True,
    in_each_runtime=False,
)

"""Ollama, with the projector in the Modelfile, takes a picture.

Ollama runs only some projectors, and it can load a model and yet drop the picture. So the same question is
asked with a picture and without, and the prompts must differ in length. If they do not, the release has no
files for Ollama.
"""

from ...core.child import ChildFailed
from ...core.events import step
from ...formats.report import Check
from ...runtime.ollama import NotCreated, running_ollama
from ...runtime.server import Refusal
from ..definition import CheckDefinition
from ..ollama.settings import ollama_setup
from ..pictures import as_base64, shapes
from ..serving import context_of
from ..subject import Built, Resources, Source
from .ollama import CONTEXT, generating, unusable, without_paths

NAME = "ollama_images"
QUESTION = {"role": "user", "content": "What colour is the circle?"}


def ollama_images(source: Source, built: Built, resources: Resources) -> list[Check]:
    output = min(generating(built.outputs), key=lambda each: each.size)
    settings = ollama_setup(source).settings
    assert built.projector
    names, files = (built.projector.name,), [*output.paths, built.projector]
    if not settings or len(output.paths) > 1 or output.size > resources.memory:
        return []  # `ollama` says why.
    context = context_of(output, CONTEXT)
    try:
        with (
            step("Showing Ollama a picture"),
            running_ollama(
                files, settings.modelfile(), resources.scratch, context=context, threads=resources.threads
            ) as ollama,
        ):
            messages = (QUESTION, QUESTION | {"images": [as_base64(shapes(256, 256))]})
            without, with_picture = (ollama.prompt_tokens({"messages": [message]}) for message in messages)
            name = f"Ollama {ollama.version}"
            sees = ollama.can("vision")
    except NotCreated as failure:
        failed = {"status": "failed", "effect": "chat"}
        return [unusable(NAME, without_paths(failure), names).model_copy(update=failed)]
    except ChildFailed as failure:
        return [unusable(NAME, without_paths(failure), names)]
    for reply in (without, with_picture):
        if isinstance(reply, Refusal):
            reason = without_paths(ChildFailed(f"{name} does not run the projector: {reply.message}"))
            return [unusable(NAME, reason, names)]
    if not sees or with_picture == without:
        return [unusable(NAME, f"{name} does not show the picture to the model.", names)]
    summary = f"{name} loads the projector, and answers a question with a picture."
    return [Check(name=NAME, status="passed", summary=summary, files=names, figures={"works": True})]


CHECK = CheckDefinition(
    name=NAME,
    stage="projector",
    order=3,
    revision=1,
    run=lambda subject, _: ollama_images(subject.source, subject.built, subject.resources),
    applies=lambda subject: (
        subject.built.takes_images and subject.built.planned and generating(subject.built.outputs)
    ),
    needs=("ollama", "torch"),  # Pillow comes with the same extra as torch.
    in_each_runtime=False,
)

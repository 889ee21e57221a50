"""Ollama, with the projector in the Modelfile, takes a picture. If not, the release is not for Ollama."""

from ...core.child import ChildFailed
from ...core.events import step
from ...formats.report import Check
from ...runtime.ollama import NotCreated, running_ollama
from ...runtime.server import Refusal
from ..definition import CheckDefinition
from ..ollama.settings import ollama_setup
from ..pictures import as_base64, shapes
from ..serving import context_of
from ..subject import Subject
from .ollama import CONTEXT, generating, unusable, without_paths

NAME = "ollama_images"
QUESTION = {"role": "user", "content": "What colour is the circle?"}


def ollama_images(subject: Subject) -> list[Check]:
    output, settings = min(generating(subject), key=lambda each: each.size), ollama_setup(subject).settings
    assert subject.projector
    names, files = (subject.projector.name,), [*output.paths, subject.projector]
    if not settings or len(output.paths) > 1 or output.size > subject.memory:
        return []  # `ollama` says why.
    context = context_of(output, CONTEXT)
    try:
        with (
            step("Showing Ollama a picture"),
            running_ollama(
                files, settings.modelfile(), subject.scratch, context=context, threads=subject.threads
            ) as ollama,
        ):
            messages = (QUESTION, QUESTION | {"images": [as_base64(shapes(256, 256))]})
            without, with_picture = (ollama.prompt_tokens({"messages": [message]}) for message in messages)
            name, sees = f"Ollama {ollama.version}", ollama.can("vision")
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
    run=ollama_images,
    applies=lambda subject: subject.projector and subject.planned and generating(subject),
    needs=("ollama", "torch"),  # Pillow comes with the same extra as torch.
    in_each_runtime=False,
)

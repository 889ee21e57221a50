"""The base in F32, with the LoRA file on top, computes what peft does.

llama.cpp applies an adapter at run time, with a scale and a layout of its own. This is the proof of
`source_outputs`, with the base's tensors in place of the merged ones, and with the file that will be
published loaded on top.
"""

from ...formats.report import Check
from ..definition import CheckDefinition
from ..subject import Built, Resources, Source
from .source_outputs import prove_mapping

NAME = "lora_outputs"


def lora_outputs(source: Source, built: Built, resources: Resources) -> list[Check]:
    assert source.model and source.model.base and built.lora
    base = source.model.base()
    check = prove_mapping(source, built.metadata, resources, base, lora=built.lora)
    summary = (
        check.summary if check.status == "not_run" else f"With the LoRA file on its base: {check.summary}"
    )
    return [check.model_copy(update={"name": NAME, "summary": summary, "files": (built.lora.name,)})]


CHECK = CheckDefinition(
    name=NAME,
    stage="adapter",
    order=1,
    revision=1,
    run=lambda subject, _: lora_outputs(subject.source, subject.built, subject.resources),
    applies=lambda subject: subject.built.lora,
    needs=("torch",),
    also_needs=("peft",),
    needed_to_publish=True,
)

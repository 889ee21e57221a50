"""The base in F32, with the LoRA file on top, computes what peft does."""

from dataclasses import replace

from ...convert.mapping.families import map_model
from ...formats.report import Check
from ..definition import CheckDefinition
from ..subject import Subject
from .source_outputs import prove_mapping

NAME = "lora_outputs"


def lora_outputs(subject: Subject) -> list[Check]:
    assert subject.model and subject.base and subject.lora
    base = replace(map_model(subject.base), layer_kinds=subject.model.layer_kinds, adapted=True)
    check = prove_mapping(subject, base, subject.lora)
    summary = (
        check.summary if check.status == "not_run" else f"With the LoRA file on its base: {check.summary}"
    )
    return [check.model_copy(update={"name": NAME, "summary": summary, "files": (subject.lora.name,)})]


CHECK = CheckDefinition(
    name=NAME,
    stage="adapter",
    order=1,
    revision=1,
    run=lora_outputs,
    applies=lambda subject: subject.lora,
    needs=("torch",),
    also_needs=("peft",),
    needed_to_publish=True,
)

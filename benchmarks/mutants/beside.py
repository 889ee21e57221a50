"""Faults in what stands beside a quant: a vision projector, and Ollama's Modelfile."""

from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from itertools import product
from pathlib import Path

import numpy as np

from ggufpress.convert.mapping.vision import map_projector, projector_header
from ggufpress.convert.quantize.write import write_files
from ggufpress.core.child import ChildFailed
from ggufpress.formats.mapped import MappedModel
from ggufpress.formats.output import Output
from ggufpress.pipeline.commands.build import convert
from ggufpress.pipeline.request import resolve
from ggufpress.pipeline.stages.model import open_model
from ggufpress.pipeline.stages.prove import subject_of
from ggufpress.recipes.options import Options
from ggufpress.runtime.library import runtime_child
from ggufpress.runtime.ollama import running_ollama
from ggufpress.runtime.vision import MARKER, encode_media, find_multimodal
from support.gate import opened_subject, run_check
from support.proofs import in_this_process
from support.seeing_models import seeing_checkpoint
from support.small_source import edit_json, write_source
from support.synthetic import with_tensor

from .effect import NOISE_FACTOR
from .faults import TENSOR_FAULTS, changed_keys, modelfile_faults
from .outcomes import Outcome, Sample

TOWERS = ("qwen3_vl", "qwen2_5_vl", "gemma3", "mistral3")
IMAGE = np.random.default_rng(1).integers(256, size=(11, 17, 3), dtype=np.uint8).repeat(19, 0).repeat(19, 1)
CHATML = (
    "{% for m in messages %}{% if loop.first and m.role != 'system' %}"
    "{{ '<|im_start|>system\\nBe of help.<|im_end|>\\n' }}{% endif %}"
    "{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
MODELFILES = {
    "chatml": CHATML,
    "plain turns": CHATML.replace("<|im_start|>", "### ").replace("' + m.role", "' + m.role + ':' "),
}
ROLES_OF_CHATS = (("user",), ("system", "user"), ("user", "assistant") * 5 + ("user",))


def projector_trials(name: str, folder: Path, sample: Sample) -> list[Outcome]:
    """A fault has an effect if it changes an image's features twice as much as Q8_0 does."""
    source = seeing_checkpoint(folder / "model", name)
    convert(source, quants=["Q8_0"], out=folder / "out", threads=1)
    request, path = resolve(source, Options(threads=1)), folder / "mmproj.gguf"
    right = map_projector(request.checkpoint.files)

    def features(model: MappedModel, tensor_type: str = "F16") -> np.ndarray | None:
        write_files(model, {path: projector_header(model, tensor_type, {})}, threads=1)
        arguments = (find_multimodal(), folder / "out/model-Q8_0.gguf", path, MARKER, IMAGE, 1)
        try:
            with runtime_child() as child:
                return child.call_within(20, encode_media, *arguments).rows
        except ChildFailed:
            return None

    exact = features(right)
    noise = np.square(features(right, "Q8_0") - exact).sum()
    outcomes = []
    with open_model(request, folder) as opened, in_this_process():
        subject = subject_of(request, opened, folder).with_built(projector=path)
        for fault, model in _wrong_projectors(name, right, sample):
            found, caught_by = features(model), None
            if found is not None and (
                found.shape != exact.shape or not np.square(found - exact).sum() <= NOISE_FACTOR * noise
            ):
                [check] = run_check("projector_outputs", subject)
                caught_by = check.name if check.status == "failed" else ""
            outcomes.append(Outcome("projectors", fault, caught_by))
    return outcomes


def _wrong_projectors(name: str, right: MappedModel, sample: Sample) -> Iterator[tuple[str, MappedModel]]:
    for tensor, how in product(right.tensors, TENSOR_FAULTS):
        fault = f"{name}: {tensor.name} {how}"
        if (random := sample.draw(fault)) and (wrong := TENSOR_FAULTS[how](right, tensor, random)):
            yield fault, reduce(with_tensor, wrong, right)
    for key, value in changed_keys(right.metadata, "clip."):
        fault = f"{name}: {key} {'dropped' if value is None else f'= {value.data}'}"
        if sample.draw(fault):
            keys = {own: each for own, each in {**right.metadata, key: value}.items() if each}
            yield fault, replace(right, metadata=keys)


def modelfile_trials(name: str, folder: Path, sample: Sample) -> list[Outcome]:
    """A fault has an effect if Ollama then writes another prompt, or samples or stops otherwise."""
    edit_json(write_source(folder / "model") / "tokenizer_config.json", chat_template=MODELFILES[name])
    convert(folder / "model", quants=["Q8_0"], out=folder / "out", threads=1)
    output, right = Output("Q8_0", (folder / "out/model-Q8_0.gguf",)), (folder / "out/Modelfile").read_text()

    def behaviour(modelfile: str) -> object:
        chats = [
            [{"role": role, "content": f"Say {n}."} for n, role in enumerate(roles)]
            for roles in ROLES_OF_CHATS
        ]
        try:
            with running_ollama(output.paths, modelfile, folder, context=1024, threads=1) as running:
                return [running.prompt({"messages": chat}) for chat in chats], sorted(running.parameters)
        except ChildFailed:
            return None

    outcomes, expected = [], behaviour(right)
    with opened_subject(folder / "model", folder) as subject:
        subject = subject.with_built(metadata=output.headers[0].metadata, path=output.paths[0]).with_outputs(
            [output]
        )
        for how, wrong in modelfile_faults(right):
            if not sample.draw(fault := f"{name}: {how}"):
                continue
            caught_by = None
            if behaviour(wrong) not in (None, expected):
                [check] = run_check("ollama", subject.with_built(modelfile=wrong))
                caught_by = check.name if check.status == "failed" else ""
            outcomes.append(Outcome("Modelfiles", fault, caught_by))
    return outcomes

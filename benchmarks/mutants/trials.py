"""Planting each fault, keeping those that have an effect, and asking the gate about them."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property, partial, reduce
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from ggufpress import pipeline
from ggufpress.convert.quantize.encode import checked_rows
from ggufpress.convert.quantize.write import write_files
from ggufpress.formats.header import Header, Metadata, lay_out, string
from ggufpress.formats.imatrix import read_imatrix
from ggufpress.formats.mapped import MappedModel, MappedTensor
from ggufpress.formats.output import Output
from ggufpress.formats.vocab import TEMPLATE
from ggufpress.measure.scratch_model import EXACT, write_scratch_model
from ggufpress.measure.texts import builtin_text
from ggufpress.pipeline.commands.build import convert
from ggufpress.validate.chat.generated import explore_templates
from ggufpress.validate.gate import run_checks
from ggufpress.validate.subject import Subject
from support import chats
from support.adapters import save_adapter
from support.gate import opened_subject, run_check, subject_of
from support.packed_models import pack_awq, pack_bitsandbytes, pack_fp8, pack_gptq, pack_mxfp4
from support.press import rewritten
from support.proofs import in_this_process, mapped
from support.synthetic import overwrite, stored_tensors, values_of, with_tensor
from support.tiny_models import FULL, LINEAR, tiny_checkpoint, with_prediction_layer

from .code import code_faults
from .effect import Observer
from .faults import TENSOR_FAULTS, key_faults, without_each_branch
from .outcomes import Outcome, Sample

QUANTS = ("Q8_0", "Q4_K_M", "Q2_K")
RERANKER = {"head": "ForSequenceClassification", "num_labels": 1}
# One tiny model for each native mapping, by transformers' name.
NAMES = (
    "llama", "mistral", "mixtral", "smollm3", "granite", "qwen2", "qwen3", "qwen3_moe", "qwen3_5_text",
    "gemma2", "gemma3_text", "gemma4_text", "gemma4_unified_text", "phi3", "gpt2", "gpt_oss", "deepseek_v3",
    "bert", "roberta", "modernbert", "t5",
)  # fmt: skip
WIDTH = 256  # K-quants need it.


def tiny(family: str, then: Callable[[Path], object] = str, **settings: object) -> Callable[[Path], object]:
    return lambda folder: then(tiny_checkpoint(folder, family, width=WIDTH, **settings))


def adapter(folder: Path) -> None:
    base = tiny_checkpoint(folder.with_name("base"), width=WIDTH)
    save_adapter(base, folder, use_dora=True, use_rslora=True)


# Each writes a source into a folder.
FAMILIES = {name: tiny(name) for name in NAMES} | {
    "qwen3_5_moe_text": tiny("qwen3_5_moe_text", layer_types=[FULL, LINEAR, LINEAR, FULL]),
    "xlm-roberta": tiny("xlm-roberta", **RERANKER),
    "deepseek_v32": tiny("deepseek_v32", index_topk=600),
    "qwen3_vl_text": tiny("qwen3_vl_text"),
    "qwen3_5 with a draft": partial(with_prediction_layer, family="qwen3_5_text", width=WIDTH),
    "glm4_moe with a draft": partial(with_prediction_layer, family="glm4_moe", width=WIDTH),
    "GPTQ": tiny("llama", partial(pack_gptq, sym=False, desc_act=True, checkpoint_format="gptq_v2")),
    "AWQ": tiny("qwen2", pack_awq),
    "FP8": tiny("qwen3", partial(pack_fp8, strategy="block")),
    "MXFP4": tiny("gpt_oss", pack_mxfp4),
    "NF4": tiny("llama", partial(pack_bitsandbytes, load_in_4bit=True, bnb_4bit_use_double_quant=True)),
    "an adapter": adapter,
}
TEMPLATES = (
    "Qwen-Qwen2.5-7B-Instruct", "Qwen-Qwen3-0.6B", "Qwen3.5-4B", "meta-llama-Llama-3.2-3B-Instruct",
    "google-gemma-2-2b-it", "microsoft-Phi-3.5-mini-instruct", "ibm-granite-granite-3.3-2B-Instruct",
    "mistralai-Mistral-Nemo-Instruct-2407", "HuggingFaceTB-SmolLM3-3B", "deepseek-ai-DeepSeek-V3.1",
    "openai-gpt-oss-120b", "moonshotai-Kimi-K2",
)  # fmt: skip
OTHER_SEEDS = (1, 2)


class Family:
    """A tiny model's right files, and what they do."""

    def __init__(self, name: str, folder: Path, subject: Subject) -> None:
        self.name, self.folder, self.subject = name, folder, subject
        self.model = mapped(folder / "model")
        self.observer = Observer(self.model, folder)
        self.right = {path: self.observer.observe(path) for path in sorted(folder.glob("*/model-[FQ]*.gguf"))}
        self.exact = self.right.pop(folder / "plain" / "model-F32.gguf")
        self.largest = folder / "plain" / "model-Q8_0.gguf"

    def key_trials(self, sample: Sample) -> Iterator[Outcome]:
        path = self.folder / self.largest.name
        for key, value in key_faults(self.model, self._metadata):
            if sample.draw(
                fault := f"{self.name}: {key} {'dropped' if value is None else f'= {value.data}'}"
            ):
                path.write_bytes(rewritten(self.largest, {key: value}))
                yield Outcome("keys", fault, self._judge_file(path, self.largest, "hyperparameters"))

    def tensor_trials(self, sample: Sample) -> Iterator[Outcome]:
        for right, tensor, how in product(self.right, self.model.tensors, TENSOR_FAULTS):
            fault = f"{self.name}: {tensor.name} {how}, in {right.stem[6:]} ({right.parent.name})"
            if (random := sample.draw(fault)) and (wrong := TENSOR_FAULTS[how](self.model, tensor, random)):
                yield Outcome(
                    "tensors", fault, self._judge_file(self._with(right, wrong), right, "read_back")
                )

    def mapping_trials(self, sample: Sample) -> Iterator[Outcome]:
        for tensor, how in product(self.model.tensors, TENSOR_FAULTS):
            fault = f"{self.name}: {tensor.name} {how}, in the mapping"
            if (random := sample.draw(fault)) and (wrong := TENSOR_FAULTS[how](self.model, tensor, random)):
                yield Outcome("mapping", fault, self._judge_mapping(reduce(with_tensor, wrong, self.model)))
        for key, value in key_faults(self.model, self.model.metadata):
            fault = f"{self.name}: {key} {'dropped' if value is None else f'= {value.data}'}, in the mapping"
            if key.startswith(self.model.architecture) and sample.draw(fault):
                keys = {name: each for name, each in {**self.model.metadata, key: value}.items() if each}
                yield Outcome("mapping", fault, self._judge_mapping(replace(self.model, metadata=keys)))

    def code_trials(self, sample: Sample) -> Iterator[Outcome]:
        """A fault that stops the converter has no effect, as it gives no file."""
        for found in list(code_faults(self._convert)):
            if not sample.draw(fault := f"{self.name}: {found.description}"):
                continue
            with found.planted(), np.errstate(all="ignore"):
                try:
                    model = self._convert()
                except Exception:
                    model = None
                outcome = Outcome("converter's code", fault, model and self._judge_mapping(model))
            yield outcome

    def _convert(self) -> MappedModel:
        model = mapped(self.folder / "model")
        for tensor in model.tensors:
            checked_rows(tensor, next(tensor.chunks()), ["F32"]).reshape(-1, tensor.shape[-1])
            values_of(tensor)
        return model

    @cached_property
    def _metadata(self) -> Metadata:
        return Output("", (self.largest,)).headers[0].metadata

    @cached_property
    def _vocabulary(self) -> Metadata:
        return {key: value for key, value in self._metadata.items() if key.startswith("tokenizer.")}

    def _with(self, right: Path, tensors: Sequence[MappedTensor]) -> Path:
        """A copy of the file in which these tensors are quantized as the others were."""
        output, part = Output("", (Path(shutil.copy(right, self.folder)),)), self.folder / "part.gguf"
        header = Header({}, lay_out(output.tensors[tensor.name].info for tensor in tensors))
        matrix = read_imatrix(right.with_name("model-imatrix.gguf")) if output.with_imatrix else None
        write_files(reduce(with_tensor, tensors, self.model), {part: header}, threads=1, imatrix=matrix)
        for name, (_, data) in stored_tensors(part).items():
            overwrite(output, name, data)
        return output.paths[0]

    def _has_effect(self, path: Path, right: Path) -> bool:
        """A file that does not even run would be caught too easily to count."""
        mutant = self.observer.observe(path)
        return mutant is not None and self.observer.differs(self.exact, self.right[right], mutant)

    def _judge_file(self, path: Path, right: Path, likeliest: str) -> str | None:
        """The whole gate is slow, so the check that is likeliest to fail goes first."""
        if not self._has_effect(path, right):
            return None
        subject = self.subject.with_model(self.model).with_outputs([Output("", (path,))])
        if any(check.status == "failed" for check in run_check(likeliest, subject)):
            return likeliest
        with in_this_process():
            report = pipeline.validate(path, self.folder / "model", threads=1)
        return next((check.name for check in report.failures), "")

    def _judge_mapping(self, model: MappedModel) -> str | None:
        write_scratch_model(model, self._vocabulary, EXACT, self.folder / "mapped.gguf", 1)
        if not self._has_effect(self.folder / "mapped.gguf", self.largest):
            return None
        with in_this_process():
            subject = self.subject.with_model(model).with_built(metadata=self._vocabulary)
            headers = {("mapped.gguf",): Output("", (self.folder / "mapped.gguf",)).headers}
            checks = [
                *run_check("source_settings", subject.with_built(headers=headers)),
                *run_checks(subject, ["mapping"]),
            ]
        return next((check.name for check in checks if check.status == "failed"), "")


def family_trials(name: str, folder: Path, sample: Sample) -> list[Outcome]:
    source = folder / "model"
    FAMILIES[name](source)
    (folder / "text.txt").write_text(builtin_text("essays.txt")[:1500])
    make = partial(convert, source, rounding="ggml", text_only=True, threads=1)
    make(quants=["F32", *QUANTS], out=folder / "plain")
    make(quants=QUANTS[1:], out=folder / "matrix", calibration=folder / "text.txt")
    # A gate that fails everything would catch every mutant.
    with in_this_process():
        for right in ("plain/model-Q8_0.gguf", "matrix/model-Q2_K.gguf"):
            if failures := pipeline.validate(folder / right, source, threads=1).failures:
                raise SystemExit(f"{name}: the right file {right} fails. {failures[0].summary}")
    with opened_subject(source, folder) as subject:
        family = Family(name, folder, subject)
        with closing(family.observer.child):
            kinds = (family.key_trials, family.tensor_trials, family.mapping_trials, family.code_trials)
            return [outcome for trials in kinds for outcome in trials(sample)]


def template_trials(name: str, folder: Path, sample: Sample) -> list[Outcome]:
    """A branch has an effect if any conversation shows it: the gate's, or one generated with other seeds."""
    template, outcomes = chats.upstream_template(name), []
    right = chats.File.of(chats.source_of(chats.write_source(folder, template)), folder)
    tokenizer = right.source.tokenizer
    if _chat_fails(right.changed({TEMPLATE: string(template + "{# The same. #}")})):
        raise SystemExit(f"{name}: the template fails with no more than a comment added.")
    for number, (line, changed) in enumerate(without_each_branch(template)):
        if not sample.draw(fault := f"{name}: without branch {number}, in line {line}"):
            continue
        file = SimpleNamespace(
            templates={"default": changed}, special_tokens=tokenizer.special_tokens, framing=tokenizer.framing
        )
        if _chat_fails(right.changed({TEMPLATE: string(changed)})):
            outcomes.append(Outcome("templates", fault, "chat"))
        else:
            shown = any(
                explore_templates(tokenizer, file, "default", seed).difference for seed in OTHER_SEEDS
            )
            outcomes.append(Outcome("templates", fault, "" if shown else None))
    return outcomes


def _chat_fails(file: chats.File) -> bool:
    subject = subject_of(file.source.tokenizer, file.folder, roles=file.source.roles, path=file.write())
    return any(check.status == "failed" for check in run_check("chat", subject))

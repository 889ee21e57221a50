"""The check `source_outputs`: the mapped model, written in F32 and run by llama.cpp, against transformers."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from ...convert.checkpoint.packing import read_packing
from ...convert.checkpoint.pooling import read_pooling
from ...convert.mapping.families import map_model, text_config
from ...convert.quantize.write import write_files
from ...core.child import Child, ChildFailed
from ...core.documents import read_json
from ...core.errors import SourceError
from ...core.events import step
from ...core.files import scratch_folder
from ...core.source import FolderFiles, SourceFiles
from ...formats.header import Header, Metadata, TensorInfo, Value, lay_out, string, u32
from ...formats.mapped import TOKEN_TYPES, IgnoredSetting, MappedModel
from ...formats.report import Check, Limit
from ...runtime.model import open_model
from .distance import Distance, measure
from .excerpt import bound_to, write_excerpt
from .inputs import Encoder, Input, make_inputs
from .plan import ProofPlan, plan_proof
from .reference import Source, save_answers

NAME = "source_outputs"
CONTEXT_STEP = 256  # llama.cpp rounds a context up to this.


@dataclass(frozen=True)
class Comparison:
    """`proved` is against transformers with llama.cpp's values for the `ignored` settings, `true` without."""

    proved: Distance
    true: Distance
    ignored: tuple[IgnoredSetting, ...]


def source_outputs(
    model: MappedModel,
    files: SourceFiles,
    *,
    vocab: Metadata,
    encode: Encoder,
    scratch: Path,
    threads: int,
    memory: int,
    remap: Callable[[SourceFiles], MappedModel] = map_model,
) -> Check:
    """`remap` is how `model` was made from `files`. It is used on an excerpt, if the whole is too large."""
    if find_spec("torch") is None:
        summary = "torch is not installed. Install the `reference` extra: pip install 'ggufpress[reference]'."
        return Check(name=NAME, status="not_run", summary=summary, needs="torch")
    plan = plan_proof(model, memory)
    if not plan.fits:
        return Check(name=NAME, status="not_run", summary=plan.description)
    with scratch_folder(scratch) as folder, step("Proving the mapping against transformers"):
        if plan.part:
            write_excerpt(model, files, plan.part, folder / "excerpt")
            files, vocab = FolderFiles(folder / "excerpt"), {}
            try:
                model = bound_to(model, remap(files), plan.part)
            except SourceError as error:
                summary = f"The model is too large for memory, and a part of it is not valid: {error.cause}"
                return Check(name=NAME, status="not_run", summary=summary)
        write_f32(model, vocab, folder / "proof.gguf", threads)
        inputs = make_inputs(model.kind, encode, plan.tokens, model.embedding_rows)
        try:
            comparisons = compare_with_source(folder / "proof.gguf", model, files, inputs, folder, threads)
        except ChildFailed as failure:
            summary = f"The F32 conversion could not be compared with the source: {failure.cause}"
            return Check(name=NAME, status="failed", summary=summary, effect="weights")
    return _verdict(comparisons, plan, sum(len(each.ids) for each in inputs))


def bare_vocabulary(model: MappedModel) -> dict[str, Value]:
    """With these keys in place of a vocabulary, a file runs on token ids."""
    size = u32(model.embedding_rows)
    return {"tokenizer.ggml.model": string("none"), f"{model.architecture}.vocab_size": size}


def write_f32(model: MappedModel, vocab: Metadata, path: Path, threads: int) -> None:
    metadata = {**(vocab or bare_vocabulary(model)), **model.metadata}
    tensors = lay_out(TensorInfo(tensor.name, tensor.shape, "F32") for tensor in model.tensors)
    write_files(model, {path: Header(metadata, tensors)}, threads=threads)


def compare_with_source(
    path: Path, model: MappedModel, files: SourceFiles, inputs: Sequence[Input], scratch: Path, threads: int
) -> list[Comparison]:
    """Run an F32 file of `model`, once for each context at which llama.cpp computes something else."""
    shortest = math.ceil(max(len(each.ids) for each in inputs) / CONTEXT_STEP) * CONTEXT_STEP
    contexts = sorted({shortest, *(max(shortest, setting.above_context + 1) for setting in model.ignored)})
    ignored = [tuple(s for s in model.ignored if context > s.above_context) for context in contexts]
    source, saved = _source(model, files), dict[tuple[str, ...], Path]()
    with reference_child() as child:
        for settings in ((), *ignored):
            if (names := _names(settings)) not in saved:
                saved[names] = scratch / f"answers-{len(saved)}.npy"
                changes = {
                    key: value for setting in settings for key, value in setting.runtime_values.items()
                }
                typed = TOKEN_TYPES in _names(model.ignored) and TOKEN_TYPES not in names
                given = [each if typed else replace(each, second_text_from=None) for each in inputs]
                child.call(save_answers, source, changes, given, saved[names], threads)
    comparisons, pooling = [], read_pooling(files) or "mean"
    for context, settings in zip(contexts, ignored, strict=True):
        truths = [np.load(saved[names], mmap_mode="r") for names in dict.fromkeys([_names(settings), ()])]
        with open_model(path, threads=threads, exact=True, context=context) as running:
            distances = measure(model.kind, running, inputs, pooling, truths)
        comparisons.append(Comparison(distances[0], distances[-1], settings))
    return comparisons


def reference_child() -> Child:
    return Child("transformers", env={"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"})


def _names(settings: Sequence[IgnoredSetting]) -> tuple[str, ...]:
    return tuple(setting.name for setting in settings)


def _source(model: MappedModel, files: SourceFiles) -> Source:
    written = read_json(files, "config.json")
    packing = read_packing(files, written)
    paths = tuple(files.fetch(name) for name in model.weight_files)
    return Source(model.kind, *text_config(written), paths, packing.blocks if packing else ())


def _verdict(comparisons: Sequence[Comparison], plan: ProofPlan, tokens: int) -> Check:
    worst = next((each for each in comparisons if not each.proved.close), comparisons[-1])
    summary = f"In F32, {plan.scope} gives {worst.proved.text} on {tokens:,} tokens, against transformers"
    summary += " run with llama.cpp's settings." if worst.ignored else "."
    figures = worst.proved.figures | {f"true_{k}": v for k, v in worst.true.figures.items() if worst.ignored}
    check = Check(
        name=NAME,
        status="limited" if worst.ignored else "passed",
        summary=summary,
        # JSON has no NaN, which is what a file that computes nonsense gives.
        figures={name: value if math.isfinite(value) else None for name, value in figures.items()}
        | {"tokens": tokens, "whole_model": plan.part is None}
        | ({"layers": list(plan.part.layers), "experts": plan.part.experts} if plan.part else {}),
    )
    if not worst.proved.close:
        summary += f" A right mapping is {worst.proved.bound}."
        return check.model_copy(update={"status": "failed", "summary": summary, "effect": "weights"})
    limits = tuple(_limit(setting, worst, tokens, plan) for setting in worst.ignored)
    return check.model_copy(update={"limits": limits})


def _limit(setting: IgnoredSetting, comparison: Comparison, tokens: int, plan: ProofPlan) -> Limit:
    sentences = [setting.description]
    if setting.agrees_up_to:
        sentences.append(f"The two agree on inputs of up to {setting.agrees_up_to:,} tokens.")
    if setting.agrees_up_to < plan.tokens:
        subject = "this gives" if len(comparison.ignored) == 1 else "this and the other settings give"
        where = " in the part that was run" if plan.part else ""
        sentences.append(f"On {tokens:,} tokens{where}, {subject} {comparison.true.text}.")
    return Limit(name=setting.name, description=" ".join(sentences))

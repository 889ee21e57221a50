"""Running a mapped model in llama.cpp and its source in transformers, one after the other."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ...convert.checkpoint.packing import read_packing
from ...convert.checkpoint.pooling import read_pooling
from ...convert.mapping.families import text_config
from ...convert.quantize.write import write_files
from ...core.child import Child
from ...core.documents import read_json
from ...core.source import SourceFiles
from ...formats.header import Header, Metadata, TensorInfo, Value, lay_out, string, u32
from ...formats.mapped import TOKEN_TYPES, IgnoredSetting, MappedModel
from ...runtime.model import open_model
from .distance import MAX_KL, Distance, measure
from .inputs import Input
from .reference import Checkpoint, save_answers

CONTEXT_STEP = 256  # llama.cpp rounds a context up to this.

Settings = tuple[IgnoredSetting, ...]


@dataclass(frozen=True)
class Comparison:
    """`proved` is against transformers with llama.cpp's values for the `ignored` settings, `true` without.

    If `proved` had every expert switched on, `routed` is the same with the router choosing.
    """

    proved: Distance
    true: Distance
    ignored: Settings
    routed: Distance | None = None


def compare_with_source(
    model: MappedModel,
    files: SourceFiles,
    inputs: Sequence[Input],
    vocab: Metadata,
    scratch: Path,
    threads: int,
) -> Comparison:
    """Needs nothing of the architecture but its keys and tensors. A crash of either side is `ChildFailed`."""
    source, pooling = _source(model, files), read_pooling(files) or "mean"

    def run(model: MappedModel, changes: Mapping[str, Any]) -> Comparison:
        write_f32(model, vocab, scratch / "proof.gguf", threads)
        contexts = _contexts(model, inputs)
        saved = _save_references(source, changes, [(), *contexts.values()], inputs, scratch, threads)
        for context, ignored in contexts.items():
            references = [
                np.load(saved[names], mmap_mode="r") for names in dict.fromkeys([_names(ignored), ()])
            ]
            with open_model(scratch / "proof.gguf", threads=threads, exact=True, context=context) as running:
                distances = measure(model.kind, running, inputs, pooling, references)
            if not distances[0].close:
                break
        return Comparison(distances[0], distances[-1], ignored)

    first, experts = run(model, {}), model.setting("expert_count")
    if first.proved.close or not experts or not first.proved.figures.get("median_kl", math.inf) < MAX_KL:
        return first
    # Where two experts all but tie, rounding picks the other one, and that token's logits jump. The median
    # has shown that the choice is made rightly. With no choice left, the mean must show the rest.
    keys = {"expert_used_count": experts, "expert_group_count": 1, "expert_group_used_count": 1}
    metadata = {**model.metadata, **{f"{model.architecture}.{key}": u32(n) for key, n in keys.items()}}
    changes = {"num_experts_per_tok": experts, "top_k_experts": experts, "n_group": 1, "topk_group": 1}
    return replace(first, proved=run(replace(model, metadata=metadata), changes).proved, routed=first.proved)


def bare_vocabulary(model: MappedModel) -> dict[str, Value]:
    """With these keys in place of a vocabulary, a file runs on token ids."""
    size = u32(model.embedding_rows)
    return {"tokenizer.ggml.model": string("none"), f"{model.architecture}.vocab_size": size}


def write_f32(model: MappedModel, vocab: Metadata, path: Path, threads: int) -> None:
    metadata = {**(vocab or bare_vocabulary(model)), **model.metadata}
    tensors = lay_out(TensorInfo(tensor.name, tensor.shape, "F32") for tensor in model.tensors)
    write_files(
        model, {path: Header(metadata, tensors)}, threads=threads, title="Writing a scratch file in F32"
    )


def reference_child() -> Child:
    return Child("transformers", env={"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"})


def _contexts(model: MappedModel, inputs: Sequence[Input]) -> dict[int, Settings]:
    """The contexts at which llama.cpp computes different things, each with the settings that it ignores."""
    shortest = math.ceil(max(len(each.ids) for each in inputs) / CONTEXT_STEP) * CONTEXT_STEP
    contexts = sorted({shortest, *(max(shortest, setting.above_context + 1) for setting in model.ignored)})
    return {context: tuple(s for s in model.ignored if context > s.above_context) for context in contexts}


def _save_references(
    source: Checkpoint,
    changes: Mapping[str, Any],
    variants: Sequence[Settings],
    inputs: Sequence[Input],
    scratch: Path,
    threads: int,
) -> dict[tuple[str, ...], Path]:
    """transformers' answers when it ignores each set of settings as llama.cpp does."""
    saved: dict[tuple[str, ...], Path] = {}
    has_types = any(TOKEN_TYPES in _names(ignored) for ignored in variants)
    untyped = [replace(each, second_text_from=None) for each in inputs]
    with reference_child() as child:
        for names, ignored in {_names(ignored): ignored for ignored in variants}.items():
            saved[names] = scratch / f"answers-{len(saved)}.npy"
            values = {key: value for setting in ignored for key, value in setting.runtime_values.items()}
            given = inputs if has_types and TOKEN_TYPES not in names else untyped
            child.call(save_answers, source, {**values, **changes}, given, saved[names], threads)
    return saved


def _names(settings: Sequence[IgnoredSetting]) -> tuple[str, ...]:
    return tuple(setting.name for setting in settings)


def _source(model: MappedModel, files: SourceFiles) -> Checkpoint:
    written = read_json(files, "config.json")
    packing = read_packing(files, written)
    paths = tuple(files.fetch(name) for name in model.weight_files)
    source = Checkpoint(model.kind, *text_config(written), paths)
    return replace(source, packing=packing.name, blocks=packing.blocks) if packing else source

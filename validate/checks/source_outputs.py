"""The converted model computes in llama.cpp what the source computes in transformers.

This is the proof of the mapping. It runs in F32, apart from any quant, because a right 4-bit file can lie
further from the source than a wrong F32 one. A model that is too large for the memory is proved on a part of
its layers. If ggufpress has no mapping for somebody else's file, that file itself is run.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ...convert.checkpoint.adapter import AdaptedFiles
from ...convert.checkpoint.pooling import read_pooling
from ...convert.checkpoint.select import embedding_rows
from ...convert.mapping.families import map_model
from ...core.child import ChildFailed
from ...core.errors import SourceError
from ...core.events import step
from ...core.files import scratch_folder
from ...formats.header import Metadata
from ...formats.mapped import MappedModel
from ...formats.output import Output
from ...formats.report import Check, Status, not_run, of_memory
from ...formats.vocab import vocabulary_keys
from ...measure.metrics import predicts_prose
from ..definition import CheckDefinition
from ..mapping.comparison import Comparison, Proof
from ..mapping.distance import Distance
from ..mapping.excerpt import bound_to, lora_excerpt, write_excerpt
from ..mapping.ignored import limit_of, unmeasured_limits
from ..mapping.inputs import Input, describe, make_inputs, prose_tokens
from ..mapping.lengths import source_lengths
from ..mapping.own_code import own_model_code, staged_code
from ..mapping.plan import TOKENS, ProofPlan, plan_proof
from ..mapping.reference import read_checkpoint
from ..mapping.unmapped import NOISE_MARGIN, compare_file, memory_needed, source_kind
from ..subject import Built, Resources, Source

NAME = "source_outputs"
NO_TORCH = "torch is not installed. Install the `reference` extra: pip install 'ggufpress[reference]'."
# A layer with a state of its own cannot skip positions.
RECURRENT = re.compile(r"ssm_|shortconv|time_mix")


def source_outputs(source: Source, built: Built, resources: Resources) -> list[Check]:
    if not find_spec("torch"):
        limits = unmeasured_limits(source.model) if source.model else ()
        return [not_run(NAME, NO_TORCH).model_copy(update={"needs": "torch", "limits": limits})]
    if isinstance(source.files, AdaptedFiles) and not find_spec("peft"):
        return [not_run(NAME, NO_TORCH.replace("torch", "peft")).model_copy(update={"needs": "peft"})]
    if source.model:
        return [prove_mapping(source, built.metadata, resources, source.model)]
    return [_prove_file(source, resources, output) for output in built.outputs if not output.damage]


def prove_mapping(
    source: Source, metadata: Metadata, resources: Resources, model: MappedModel, lora: Path | None = None
) -> Check:
    model = whole = model.without_prediction_layers()
    files = source.files
    vocab = vocabulary_keys(metadata)
    lengths = source_lengths(source.files)
    try:
        code = own_model_code(files, source.trust)
    except SourceError as error:
        return not_run(NAME, f"{error.cause} {error.advice}")
    if code or any(RECURRENT.search(tensor.name) for tensor in model.tensors):
        lengths = replace(lengths, takes_positions=False)
    plan = plan_proof(model, lengths, resources.memory, resources.proof_disk)
    if not plan.fits:
        return not_run(NAME, plan.description, shortage=of_memory(plan.memory))
    with scratch_folder(resources.scratch) as folder, step("Proving the mapping against transformers"):
        if plan.part:
            files = write_excerpt(model, files, plan.part, folder / "excerpt")
            vocab = {}
            lora = lora and lora_excerpt(lora, model, plan.part, folder / "lora.gguf")
            try:
                by_script = source.map_excerpt if model.scripted else None
                model = bound_to(
                    model, by_script(files, folder) if by_script else map_model(files), plan.part
                )
            except SourceError as error:
                reason = f"The model is too large for memory, and a part of it is not valid: {error.cause}"
                return not_run(NAME, reason, shortage=of_memory(memory_needed(source.files)))
        inputs = make_inputs(source, model.kind, lengths, plan.tokens, model.embedding_rows)
        checkpoint = read_checkpoint(model.kind, files, model.weight_files)
        if code:
            checkpoint = replace(checkpoint, code=staged_code(source.files, code, files, folder / "code"))
        proof = Proof(checkpoint, read_pooling(files) or "mean", vocab, folder, resources.threads, lora)
        try:
            comparison = proof.compare(model, inputs)
        except ChildFailed as failure:
            summary = f"The F32 conversion could not be compared with the source: {failure.cause}"
            return Check(name=NAME, status="failed", summary=summary, effect="weights")
    reference = "transformers"
    if checkpoint.adapter:
        reference = "peft"
    elif code:
        reference = "the source's own code"
    return _verdict(comparison, plan, inputs, whole, reference)


def _verdict(
    comparison: Comparison, plan: ProofPlan, inputs: Sequence[Input], model: MappedModel, reference: str
) -> Check:
    proved = comparison.proved
    ignored = comparison.ignored
    tokens = prose_tokens(inputs)
    summary = f"In F32, {plan.scope} gives {proved.text} against {reference}"
    summary += " run with llama.cpp's settings." if ignored else "."
    summary += f" It ran on {describe(inputs)}."
    figures = _figures(proved) | (_figures(comparison.true, "true_") if ignored else {})
    routed = comparison.routed
    if routed:
        figures |= _figures(routed, "routed_")
        summary += (
            " That is with every expert switched on. With the router choosing, rounding tips some close "
            f"choices, which gives {routed.text} and a median of {routed.figures['median_kl']:.2g}."
        )
    if comparison.experts:
        proved = comparison.experts
        figures |= _figures(proved, "experts_")
        summary += f" With random routers on both sides, to reach every expert, it gives {proved.text}."
    if not proved.close:
        summary += f" A right mapping is {proved.bound}."
    figures |= {"tokens": tokens, "whole_model": plan.part is None}
    if plan.part:
        figures |= {"layers": list(plan.part.layers), "experts": plan.part.experts}
        figures |= {
            "all_layers": model.setting("block_count"),
            "all_experts": model.setting("expert_count", 0),
        }
    else:
        figures |= _training(comparison.perplexity, model.embedding_rows)
    status: Status = "passed"
    if not proved.close:
        status = "failed"
    elif ignored:
        status = "limited"
    return Check(
        name=NAME,
        status=status,
        summary=summary,
        figures=figures,
        limits=tuple(limit_of(setting, model, comparison, plan) for setting in ignored if proved.close),
        effect=None if proved.close else "weights",
    )


def _prove_file(source: Source, resources: Resources, output: Output) -> Check:
    files = source.files
    try:
        needed = memory_needed(files)
        if needed > resources.memory:
            reason = f"transformers needs {needed / 2**30:.1f} GiB for the source. Raise --memory."
            return not_run(NAME, reason, output.names, of_memory(needed))
        lengths = replace(source_lengths(files), takes_positions=False)
        rows = embedding_rows(files)
        rows = rows or len(source.tokenizer.definition.tokens)
        inputs = make_inputs(source, source_kind(files), lengths, min(TOKENS, lengths.short_context), rows)
        with scratch_folder(resources.scratch) as folder, step("Running the file against transformers"):
            comparison = compare_file(output, files, inputs, folder, resources.threads)
    except SourceError as error:
        return not_run(NAME, f"transformers cannot run the source. {error.cause}", output.names)
    except (ChildFailed, ValueError) as failure:  # The second is numpy's, for answers of another size.
        summary = f"{output.quant} could not be compared with the source: {failure}"
        return Check(name=NAME, status="failed", summary=summary, files=output.names, effect="weights")
    found, noise = comparison.found, comparison.noise
    summary = f"{output.quant} itself gives {found.text} against transformers. It ran on {describe(inputs)}."
    if noise:
        summary += f" Noise as large as its rounding gives {noise.text}."
        summary += f" A right file has under {NOISE_MARGIN} times that error."
    elif not comparison.close:
        summary += f" A right file is {found.bound}."
    return Check(
        name=NAME,
        status="passed" if comparison.close else "failed",
        summary=summary,
        files=output.names,
        figures=_figures(found)
        | (_figures(noise, "noise_") if noise else {})
        | {"tokens": prose_tokens(inputs), "whole_model": True}
        | _training(comparison.perplexity, rows),
        effect=None if comparison.close else "weights",
    )


def _figures(distance: Distance, prefix: str = "") -> dict[str, Any]:
    # JSON has no NaN, which is what a file that computes nonsense gives.
    return {
        prefix + name: value if math.isfinite(value) else None for name, value in distance.figures.items()
    }


def _training(perplexity: float | None, vocabulary: int) -> dict[str, Any]:
    if perplexity is None or not math.isfinite(perplexity):
        return {}
    return {
        "source_perplexity": float(f"{perplexity:.3g}"),
        "trained": predicts_prose(perplexity, vocabulary),
    }


CHECK = CheckDefinition(
    name=NAME,
    stage="mapping",
    order=2,
    revision=3,
    run=lambda subject, _: source_outputs(subject.source, subject.built, subject.resources),
    applies=lambda subject: subject.source.model or subject.built.outputs,
    also_needs=("torch",),
    needed_to_publish=True,
    always_listed=True,
)

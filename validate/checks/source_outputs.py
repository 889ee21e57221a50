"""The converted model computes in llama.cpp what the source computes in transformers.

This is the proof of the mapping. It runs in F32, apart from any quant, because a right 4-bit file can lie
further from the source than a wrong F32 one. Both sides hold one weight at a time, so every layer and every
expert runs whatever the model's size. If ggufpress has no mapping for somebody else's file, that file itself
is run.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ...convert.checkpoint.select import embedding_rows
from ...core.child import ChildFailed
from ...core.errors import OldRuntimeError, SourceError
from ...core.events import step
from ...core.files import scratch_folder
from ...core.overlay import AdaptedFiles
from ...formats.header import Metadata
from ...formats.mapped import MappedModel
from ...formats.output import Output
from ...formats.proof import TOKENS, Input
from ...formats.report import Check, Status, not_run, of_memory
from ...formats.vocab import vocabulary_keys
from ...measure.metrics import predicts_prose
from ...reference.checkpoint import read_checkpoint
from ...reference.lengths import source_lengths
from ...reference.own_code import own_model_code, staged_code
from ..definition import CheckDefinition
from ..mapping.comparison import Comparison, NoReference, Proof
from ..mapping.distance import Distance
from ..mapping.ignored import limit_of, unmeasured_limits
from ..mapping.inputs import describe, make_inputs, prose_tokens, through_every_expert
from ..mapping.plan import ProofPlan, plan_proof
from ..mapping.unmapped import NOISE_MARGIN, compare_file, source_kind
from ..subject import Built, Resources, Source

NAME = "source_outputs"
NO_TORCH = "torch is not installed. Install the `reference` extra: pip install 'ggufpress[reference]'."
# The makers' libraries with which the reference unpacks weights, by the names of the packings.
UNPACKED_BY = {
    "bitsandbytes 4-bit": "bitsandbytes",
    "bitsandbytes int8": "bitsandbytes",
    "packed integers": "compressed_tensors",
}


def source_outputs(source: Source, built: Built, resources: Resources) -> list[Check]:
    if not find_spec("torch"):
        limits = unmeasured_limits(source.model) if source.model else ()
        return [not_run(NAME, NO_TORCH).model_copy(update={"needs": "torch", "limits": limits})]
    if isinstance(source.files, AdaptedFiles) and not find_spec("peft"):
        return [not_run(NAME, NO_TORCH.replace("torch", "peft")).model_copy(update={"needs": "peft"})]
    if source.gguf and source.is_rounded:
        proof = _prove_file(source, resources, source.gguf.fetched())
        return [
            proof.model_copy(update={"files": (), "summary": f"{source.gguf.file_name}: {proof.summary}"})
        ]
    if source.model:
        return [prove_mapping(source, built.metadata, resources, source.model)]
    return [_prove_file(source, resources, output) for output in built.outputs if not output.damage]


def prove_mapping(
    source: Source,
    metadata: Metadata,
    resources: Resources,
    model: MappedModel,
    *,
    lora: Path | None = None,
    prediction_layer: int | None = None,
) -> Check:
    """Of the model's own output, or of one of its prediction layers."""
    files, lengths = source.files, source_lengths(source.files)
    for library in filter(None, map(UNPACKED_BY.get, model.packings)):
        if not find_spec(library):
            return not_run(NAME, NO_TORCH.replace("torch", library))
    try:
        code = own_model_code(files, source.trust)
    except SourceError as error:
        return not_run(NAME, f"{error.cause} {error.advice}")
    if code:
        lengths = replace(lengths, takes_positions=False, takes_image_positions=False)
    plan = plan_proof(model, lengths, resources.memory)
    if not plan.fits:
        return not_run(NAME, plan.description, shortage=of_memory(plan.memory))
    inputs = make_inputs(source, model.kind, plan.lengths, plan.tokens, model.embedding_rows)
    if prediction_layer is None:
        model = model.without_prediction_layers()
    else:  # llama.cpp drafts without the indexer, which only costs some accepted tokens in a long text.
        inputs = [Input(inputs[0].ids[: min(TOKENS, lengths.indexed_tokens or TOKENS)])]
    if model.setting("expert_count"):
        inputs.insert(1, through_every_expert(inputs[0], model.setting("expert_count")))
    with scratch_folder(resources.scratch) as folder, step("Proving the mapping against transformers"):
        checkpoint = read_checkpoint(model.kind, files)
        if code:
            checkpoint = replace(checkpoint, code=staged_code(files, code, folder / "code"))
        vocab = vocabulary_keys(metadata)
        proof = Proof(files, checkpoint, vocab, folder, resources.threads, lora, prediction_layer)
        try:
            comparison = proof.compare(model, inputs)
        except (NoReference, OldRuntimeError) as error:
            return not_run(NAME, error.cause)
        except ChildFailed as failure:
            summary = f"The F32 conversion could not be compared with the source: {failure.cause}"
            return Check(name=NAME, status="failed", summary=summary, effect="weights")
    reference = "transformers"
    if checkpoint.adapter:
        reference = "peft"
    elif code:
        reference = "the source's own code"
    scope = "the whole model" if prediction_layer is None else f"prediction layer {prediction_layer + 1}"
    return _verdict(comparison, plan, inputs, model, f"{scope} gives {{}} against {reference}")


def _verdict(
    comparison: Comparison, plan: ProofPlan, inputs: Sequence[Input], model: MappedModel, finding: str
) -> Check:
    """`finding` has a place for the distance."""
    proved, ignored, usage = comparison.proved, comparison.ignored, comparison.usage
    summary = f"In F32, {finding.format(proved.text)}"
    summary += " run with llama.cpp's settings." if ignored else "."
    summary += f" It ran on {describe(inputs)}."
    figures = _figures(proved) | (_figures(comparison.true, "true_") if ignored else {})
    figures |= {"tokens": prose_tokens(inputs), "whole_model": True}
    figures |= _training(comparison.perplexity, model.embedding_rows)
    if usage.ties:
        summary += f" At {usage.ties:,} ties between experts, llama.cpp was given the source's choice."
    if usage.other_routes:
        summary += f" It chose other experts than the source {usage.other_routes:,} times without a tie."
    if model.setting("expert_count"):
        figures |= {"tied_routes": usage.ties, "other_routes": usage.other_routes}
    if not proved.close:
        summary += f" A right mapping is {proved.bound}."
        return Check(name=NAME, status="failed", summary=summary, figures=figures, effect="weights")

    unreached = 0
    for tensor in model.tensors:
        experts = usage.weights.get(tensor.name)
        unreached = max(unreached, tensor.shape[0] - len(experts) if experts else 0)
    if unreached:
        return not_run(NAME, f"{summary} But {unreached:,} experts of a layer were never reached.")
    if model.setting("expert_count"):
        summary += " Every expert ran."
    figures["unread_tensors"] = [tensor.name for tensor in model.tensors if tensor.name not in usage.weights]
    status: Status = "limited" if ignored else "passed"
    limits = tuple(limit_of(setting, model, comparison, plan) for setting in ignored)
    return Check(name=NAME, status=status, summary=summary, figures=figures, limits=limits)


def _prove_file(source: Source, resources: Resources, output: Output) -> Check:
    files = source.files
    try:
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
    revision=4,
    needs_checkpoint=True,
    run=lambda subject, _: source_outputs(subject.source, subject.built, subject.resources),
    applies=lambda subject: subject.source.model or subject.built.outputs,
    also_needs=("torch",),
    needed_to_publish=True,
    always_listed=True,
)

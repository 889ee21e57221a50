"""A right quant of the same types as a file, and the bound that follows from it.

It is rounded from the mapped weights as llama-quantize would do it, so the file has no say in its own bound.
"""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ...convert.quantize.coverage import EXEMPT_TENSORS
from ...convert.quantize.encode import encode_chunk
from ...convert.quantize.pool import run_in_order
from ...convert.quantize.sampled import SampledKernels
from ...convert.quantize.write import Kernels, choose_quantizer
from ...core.events import step
from ...formats.header import TensorInfo, lay_out
from ...formats.imatrix import Activations, ImportanceMatrix
from ...formats.mapped import MappedModel, MappedTensor
from ...formats.output import Output
from ...measure.figures import KeptAnswers, compare_batches, figures_of, joined
from ...runtime import ggml, importance
from ...runtime.library import runtime_child
from .bounds import TYPICAL_ERROR

EMBEDDINGS, HEAD = "token_embd.weight", "output.weight"
# A model that was trained for one of these types loses little in it, and any other is ruined. Holding it to
# a type of 4 bits tells the two apart.
TRAINED_FOR, STAND_IN = ("TQ1_0", "TQ2_0", "Q1_0", "Q2_0"), "Q4_0"
# By measure: how many times a right quant's loss a file may have, and a loss that nobody would notice.
# Embeddings and scores come one for each input, so they are fewer, and vary more between right files.
FACTORS = {"kl": 1.5, "cosine": 2, "score_difference": 3}
UNNOTICED = {"kl": 1e-3, "cosine": 1e-4, "score_difference": 0.02}
STANDARD_ERRORS = 2
# No column of a matrix counts for less than this share of the mean.
LEAST_IMPORTANCE = 1e-3


def bound_from(measure: str, right: Mapping[str, Any]) -> float:
    """The most KL or difference in scores, or the least cosine, given a right quant's figures."""
    loss = 1 - right[measure] if measure == "cosine" else right[measure]
    loss += STANDARD_ERRORS * right.get("kl_standard_error", 0)
    allowed = float(FACTORS[measure] * loss + UNNOTICED[measure])
    return 1 - allowed if measure == "cosine" else allowed


def in_types_of(
    model: MappedModel, output: Output, *, may_be_ruined: bool
) -> tuple[MappedModel, tuple[TensorInfo, ...]] | None:
    """The model with the file's tensors, and their types. None if the file is not of this model's shape."""
    mapped = {tensor.name: tensor for tensor in model.tensors}
    tensors = list(model.tensors)
    if HEAD in output.tensors and HEAD not in mapped:  # Converters differ on writing a tied head.
        tensors.append(replace(mapped[EMBEDDINGS], name=HEAD))
    infos = []
    for tensor in tensors:
        stored = output.tensors.get(tensor.name) or (tensor.name == HEAD and output.tensors.get(EMBEDDINGS))
        if (
            not stored
            or not stored.has_shape(tensor.shape)
            or stored.info.type not in ("F32", *TYPICAL_ERROR)
        ):
            return None
        is_replaced = stored.info.type in TRAINED_FOR and not may_be_ruined
        infos.append(TensorInfo(tensor.name, tensor.shape, STAND_IN if is_replaced else stored.info.type))
    return replace(model, tensors=tuple(tensors)), lay_out(infos)


def takes_matrix(output: Output) -> bool:
    """A file that names a matrix is held to a right quant with one, which is the stricter test."""
    types = {tensor.info.type for tensor in output.tensors.values()} & TYPICAL_ERROR.keys()
    return output.with_imatrix or any(map(ggml.aborts_without_importance, types))


def own_importance(
    baseline: Path, model: MappedModel, ids: Sequence[int], threads: int
) -> dict[str, Activations]:
    """From one short run of the unquantized model."""
    names = {tensor.name for tensor in model.tensors} - set(EXEMPT_TENSORS)
    with runtime_child() as child:
        child.call(importance.load, baseline)
        child.call(importance.watch, names, len(ids), threads)
        child.call(importance.observe, ids)
        return child.call(importance.collected)


def matrix_for(infos: Sequence[TensorInfo], seen: Mapping[str, Activations]) -> ImportanceMatrix | None:
    """In a tensor that was not seen, and whose type needs values, all columns count alike."""
    entries = {}
    for info in infos:
        if info.name in seen or ggml.aborts_without_importance(info.type):
            means = np.ones((int(np.prod(info.shape[:-2])), info.shape[-1]), np.float32)
            if info.name in seen and seen[info.name].sums.any():
                means = seen[info.name].importance()
            entries[info.name] = Activations(
                means + LEAST_IMPORTANCE * means.mean(), np.ones_like(means[:, 0])
            )
    return ImportanceMatrix(entries) if entries else None


def are_right_quants(
    model: MappedModel, outputs: Sequence[Output], threads: int, kernels: Kernels
) -> set[Output]:
    """Those that have the very bytes of their right quants. One pass over the weights serves them all."""
    names = {tensor.name for tensor in model.tensors}
    same = set()
    for output in outputs:
        infos = [stored.info for stored in output.tensors.values()]
        has_stand_ins = any(info.type in TRAINED_FOR for info in infos)
        is_alike = output.tensors.keys() == names and in_types_of(model, output, may_be_ruined=False)
        if is_alike and not has_stand_ins and not takes_matrix(output):
            same.add(output)
    if not same:
        return same
    quantizer = choose_quantizer(model, kernels, SampledKernels())

    def differing(tensor: MappedTensor, span: tuple[int, int], candidates: set[Output]) -> set[Output]:
        stored = {output: output.tensors[tensor.name] for output in candidates}
        right = encode_chunk(tensor, span, {each.info.type for each in stored.values()}, None, quantizer)
        return {
            output for output, each in stored.items() if each.read(*span) != right[each.info.type].tobytes()
        }

    spans = [(tensor, span) for tensor in model.tensors for span in tensor.chunks()]
    with step("Rounding the source again, to compare", len(spans)) as advance:
        for found in run_in_order((partial(differing, *each, set(same)) for each in spans if same), threads):
            same -= found
            advance(1)
    return same


def run_right_quant(
    path: Path, baseline: KeptAnswers, judged: Mapping[str, Any], threads: int
) -> Mapping[str, Any]:
    """Its figures, to bound a file that has the figures `judged`.

    No token's KL is negative. So once the KL so far, spread over all tokens, gives a bound that the file
    meets, the other tokens could only raise that bound, and they are not run.
    """
    batches, total, tokens = [], 0.0, 0
    with closing(baseline.evaluation.answers([path], threads)) as answers:
        for batch in compare_batches(baseline, answers):
            batches.append(batch)
            if "kl" not in batch:
                continue
            total, tokens = total + float(batch["kl"].sum()), tokens + len(batch["kl"])
            at_least = {"kl": round(total / judged["scored_tokens"], 6), "scored_tokens": tokens}
            if tokens < judged["scored_tokens"] and judged["kl"] <= round(bound_from("kl", at_least), 6):
                return at_least
    return figures_of(baseline, joined(batches))

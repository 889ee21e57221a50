"""An importance matrix held against a model: its shape, its values and what it covers."""

import math
from collections.abc import Collection, Container, Iterable, Sequence
from dataclasses import replace

import numpy as np

from ...core.errors import SourceError
from ...formats.imatrix import RECOMPUTE, Activations, ImportanceMatrix
from ...formats.mapped import MappedModel
from ...runtime.ggml import Floats

# The fewest weights that share a scale. If none of them has any importance, ggml stores them all as zero.
GROUP_WEIGHTS = 16
# No model's activations come near the root of this, and ggml's sums overflow not far above it.
MAX_IMPORTANCE = 1e20
# These are looked up, not multiplied, or left out by llama-imatrix: a matrix need not cover them.
EXEMPT_TENSORS = ("token_embd.weight", "per_layer_token_embd.weight", "output.weight")
# In a layer, the tensors of each group are multiplied with the same input. Converters fuse some of them.
SAME_INPUT = (
    ("attn_qkv", "attn_q", "attn_k", "attn_v"),
    ("ffn_gate", "ffn_up"),
    ("ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps"),
    ("ffn_gate_shexp", "ffn_up_shexp"),
)


def sharing_input(name: str) -> list[str]:
    layer, _, kind = name.removesuffix(".weight").rpartition(".")
    return [f"{layer}.{other}.weight" for group in SAME_INPUT if kind in group for other in group]


def with_shared_entries(model: MappedModel, matrix: ImportanceMatrix) -> ImportanceMatrix:
    """A tensor without an entry gets that of another with the same input."""
    entries = dict(matrix.entries)
    for tensor in model.tensors:
        for other in sharing_input(tensor.name):
            entry = matrix.entries.get(other)
            if entry:
                entries.setdefault(tensor.name, entry)
    return replace(matrix, entries=entries)


def require_coverage(model: MappedModel, matrix: ImportanceMatrix, weighed: Collection[str]) -> None:
    """A user's matrix must have seen the `weighed` tensors of every layer that runs."""
    usable_importance(model, matrix)
    lacking = []
    for tensor in model.without_prediction_layers().tensors:
        entry = matrix.entries.get(tensor.name)
        if "blk." in tensor.name and tensor.name in weighed and not (entry and entry.counts.any()):
            lacking.append(tensor.name)
    if lacking:
        raise SourceError(
            f"The importance matrix has no values for {some_names(lacking)}.",
            "Compute one that has with --calibration TEXT or --sample-calibration, or give those tensors "
            "Q8_0 in a mix of your own.",
        )


def is_usable(entry: Activations, width: int) -> bool:
    groups = entry.importance().reshape(-1, math.gcd(GROUP_WEIGHTS, width))
    return bool(entry.counts.any() and groups.any(axis=1).all())


def usable_importance(model: MappedModel, matrix: ImportanceMatrix) -> dict[str, Floats]:
    """For each tensor that the matrix covers, a row of importance values for each of its experts."""
    usable, matched = {}, False
    for tensor in model.tensors:
        entry = matrix.entries.get(tensor.name)
        if entry is None:
            continue
        values = entry.importance()
        shape = (math.prod(tensor.shape[:-2]), tensor.shape[-1])
        if values.size != math.prod(shape):
            if tensor.name == "token_embd.weight":  # Old files have such an entry, and llama.cpp ignores it.
                continue
            raise SourceError(
                f"The importance matrix has {values.size:,} values for {tensor.name}, "
                f"which needs {math.prod(shape):,}.",
                "It was made for another model. Use this model's, or compute one with --calibration TEXT.",
            )
        if not (np.isfinite(entry.counts).all() and values.min() >= 0 and values.max() <= MAX_IMPORTANCE):
            raise SourceError(
                f"The importance matrix has NaN, infinite, huge or negative values for {tensor.name}.",
                RECOMPUTE,
            )
        matched = True
        if is_usable(entry, shape[1]):
            usable[tensor.name] = values.reshape(shape)
    if not usable:
        fault = "holds only zeros for this model" if matched else "names none of this model's tensors"
        raise SourceError(f"The importance matrix {fault}.", RECOMPUTE)
    return usable


def coverage_notes(matrix: ImportanceMatrix, usable: Container[str], quantized: Iterable[str]) -> list[str]:
    """What the report must disclose about the `quantized` tensors."""
    names = [name for name in quantized if name not in EXEMPT_TENSORS]
    notes = []
    uncovered = [name for name in names if name not in usable]
    if uncovered:
        notes.append(
            f"The importance matrix has no values, or runs of zeros, for {some_names(uncovered)}. "
            "Such tensors are quantized without it, and at 4 bits where their type needs one."
        )
    of_experts = [matrix.entries[name].counts for name in names if name in usable and "_exps" in name]
    if of_experts:
        notes.append(_expert_coverage(np.concatenate(of_experts)))
    return notes


def _expert_coverage(counts: Floats) -> str:
    note = (
        f"In calibration, the experts' matrices saw from {counts.min():,.0f} to {counts.max():,.0f} tokens, "
        f"and {np.median(counts):,.0f} at the median."
    )
    if not counts.all():
        note += f" The text never reached {(counts == 0).sum():,} of those {len(counts):,}."
    return note


def some_names(names: Sequence[str]) -> str:
    shown = 3
    return ", ".join(names[:shown]) + (f" and {len(names) - shown} more" if len(names) > shown else "")

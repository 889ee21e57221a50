"""An importance matrix held against a model: its shape, its values and what it covers."""

import math
from collections.abc import Container, Iterable, Sequence

import numpy as np

from ...core.errors import SourceError
from ...formats.imatrix import RECOMPUTE, ImportanceMatrix
from ...formats.mapped import MappedModel
from ...runtime.ggml import Floats

# The fewest weights that share a scale. If none of them has any importance, ggml stores them all as zero.
GROUP_WEIGHTS = 16
# No model's activations come near the root of this, and ggml's sums overflow not far above it.
MAX_IMPORTANCE = 1e20
# These are looked up, not multiplied, or left out by llama-imatrix: a matrix need not cover them.
EXEMPT_TENSORS = ("token_embd.weight", "per_layer_token_embd.weight", "output.weight")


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
        if entry.counts.any() and values.reshape(-1, math.gcd(GROUP_WEIGHTS, shape[1])).any(axis=1).all():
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
    partly = [name for name in names if name in usable and not matrix.entries[name].counts.all()]
    if partly:
        notes.append(
            f"The calibration text never reached some experts in {some_names(partly)}. "
            "In those experts all columns count alike."
        )
    return notes


def some_names(names: Sequence[str]) -> str:
    shown = 3
    return ", ".join(names[:shown]) + (f" and {len(names) - shown} more" if len(names) > shown else "")

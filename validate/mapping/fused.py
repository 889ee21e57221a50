"""llama.cpp also loads some matrices joined into one, and its own converter may write them so."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...formats.mapped import MappedModel, MappedTensor

FUSIONS = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}


def fused_like(model: MappedModel, names: Collection[str]) -> MappedModel:
    """The same model, with those matrices joined that a file with these tensor names has joined."""
    tensors = {tensor.name: tensor for tensor in model.tensors}
    for name in names:
        block, _, module = name.removesuffix(".weight").rpartition(".")
        parts = [f"{block}.{part}.weight" for part in FUSIONS.get(module, ())]
        if name.endswith(".weight") and name not in tensors and parts and all(p in tensors for p in parts):
            tensors[name] = _joined(name, [tensors.pop(part) for part in parts])
    return replace(model, tensors=tuple(tensors.values()))


def _joined(name: str, parts: Sequence[MappedTensor]) -> MappedTensor:
    height = sum(part.rows_per_matrix for part in parts)

    def read(start: int, stop: int) -> Any:
        matrix, first = divmod(start, height)  # A chunk never spans two matrices.
        last, pieces = first + stop - start, []
        for part in parts:
            rows = part.rows_per_matrix
            if first < rows and last > 0:
                pieces.append(part.read(matrix * rows + max(first, 0), matrix * rows + min(last, rows)))
            first, last = first - rows, last - rows
        return np.concatenate(pieces, dtype=np.float32)

    shape = (*parts[0].shape[:-2], height, parts[0].shape[-1])
    return MappedTensor(name, shape, " and ".join(part.derivation for part in parts), read)

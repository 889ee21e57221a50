"""A fine-tune's base, in the fine-tune's own shape, so that the two can run on the same token ids."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...formats.mapped import MappedModel, MappedTensor

EMBEDDINGS, HEAD = "token_embd.weight", "output.weight"


def before_training(tuned: MappedModel, base: MappedModel) -> MappedModel | None:
    """Rows that the base lacks are the fine-tune's. None if the two are different architectures."""
    old = {tensor.name: tensor for tensor in base.tensors}
    old.setdefault(HEAD, old[EMBEDDINGS])
    tensors = []
    for tensor in tuned.tensors:
        original = old.get(tensor.name)
        first_fixed_axis = 1 if tensor.name in (EMBEDDINGS, HEAD) else 0
        if not original or original.shape[first_fixed_axis:] != tensor.shape[first_fixed_axis:]:
            return None
        tensors.append(
            replace(tensor, read=partial(_rows, original, tensor), read_packed=None, grid_type=None)
        )
    return replace(tuned, tensors=tuple(tensors))


def _rows(original: MappedTensor, tuned: MappedTensor, start: int, stop: int) -> NDArray[Any]:
    if stop <= original.rows:
        return original.read(start, stop)
    rows = tuned.read(start, stop).astype(np.float32)
    if start < original.rows:
        rows[: original.rows - start] = original.read(start, original.rows)
    return rows

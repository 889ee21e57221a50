"""Error-compensating rounding, as other people's quantizers do it, in its two usual forms."""

import numpy as np

from ggufpress.formats.tensor_types import block_weights
from ggufpress.runtime import ggml, importance
from ggufpress.runtime.library import runtime_child

from .synthetic import overwrite, values_of


def _factor(inputs, damping):
    """The upper Cholesky factor of the inverse of the inputs' second moments."""
    moments = (inputs.T @ inputs).astype(np.float64)
    diagonal = np.diag(moments)
    return np.linalg.cholesky(np.linalg.inv(moments + np.diag(damping * (diagonal + np.median(diagonal))))).T


def by_blocks(tensor_type, weights, inputs, damping):
    """ggml rounds each block, and its error is carried into the later ones."""
    factor, size, parts = _factor(inputs, damping), block_weights(tensor_type), []
    for start in range(0, weights.shape[1], size):
        here, later = slice(start, start + size), slice(start + size, None)
        block = np.ascontiguousarray(weights[:, here], np.float32)
        data = ggml.quantize(tensor_type, block, (np.diag(factor)[here] ** -2).astype(np.float32))
        error = block - ggml.dequantize(tensor_type, data).reshape(block.shape)
        weights[:, later] -= error @ np.linalg.solve(factor[here, here], factor[here, later])
        parts.append(data.reshape(len(block), -1))
    return np.concatenate(parts, axis=1)


def by_columns(tensor_type, weights, inputs, damping):
    """GPTQ for Q4_0: the scales are fixed first, and the columns with the largest inputs go first."""
    assert tensor_type == "Q4_0"
    blocks = ggml.quantize("Q4_0", weights.astype(np.float32)).reshape(len(weights), -1, 18).copy()
    scales = blocks[..., :2].copy().view(np.float16).astype(np.float64).repeat(32, axis=2)
    order = np.argsort(-np.square(inputs).sum(axis=0))
    factor, columns = _factor(inputs[:, order], damping), np.ascontiguousarray(weights[:, order].T)
    steps = scales.reshape(weights.shape)[:, order].T
    levels, errors = np.zeros(weights.shape, np.uint8), np.zeros_like(columns)
    for place, column in enumerate(order):
        shifted = columns[place] - factor[:place, place] @ errors[:place]
        level = np.clip(np.round(shifted / steps[place]), -8, 7)
        errors[place] = (shifted - level * steps[place]) / factor[place, place]
        levels[:, column] = level + 8
    halves = levels.reshape(len(weights), -1, 2, 16)
    blocks[..., 2:] = halves[:, :, 0] | halves[:, :, 1] << 4
    return blocks


def compensate(model, output, ids, method=by_blocks, damping=0.1, prefix="blk."):
    """Round the file's layers anew, in place, by the inputs that they get on these ids."""
    stored = output.tensors
    tensors = [t for t in model.tensors if t.name.startswith(prefix) and stored[t.name].info.type != "F32"]
    with runtime_child() as child:
        inputs = child.call(importance.inputs_of, output.paths[0], [t.name for t in tensors], ids, 1)
    for tensor in tensors:
        matrices = values_of(tensor).astype(np.float64).reshape(-1, *tensor.shape[-2:])
        for number, weights in enumerate(matrices):
            if (seen := inputs.get((tensor.name, number))) is not None:
                data = method(stored[tensor.name].info.type, weights, seen, damping).tobytes()
                overwrite(output, tensor.name, data, offset=number * len(data))

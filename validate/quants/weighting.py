"""Whether a file that names an importance matrix was really rounded with one that suits this model.

A matrix trades plain error away, so `read_back` allows such a file more. But anybody can write the key. What
earns the wider margins is less error than ggml's plain rounding has, on the model's real inputs.
"""

import numpy as np

from ...convert.quantize.write import UNWEIGHED_TYPES
from ...formats.mapped import MappedModel, MappedTensor
from ...formats.output import Output, StoredTensor
from ...runtime import ggml
from .bounds import TINY, TYPICAL_ERROR, ggml_residual
from .compensation import Inputs, at_unit_length, decoded_rows

SAMPLED_TENSORS, SAMPLED_ROWS = 32, 32

Sample = list[tuple[MappedTensor, StoredTensor]]


def sample_tensors(model: MappedModel, output: Output) -> Sample:
    """Of the layers' quantized matrices, some of each depth."""
    pairs = []
    for mapped in model.tensors:
        stored = output.tensors.get(mapped.name)
        is_quantized = (
            stored and stored.info.type in TYPICAL_ERROR and stored.info.type not in UNWEIGHED_TYPES
        )
        if stored and is_quantized and "blk." in mapped.name and stored.has_shape(mapped.shape):
            pairs.append((mapped, stored))
    places = np.linspace(0, len(pairs) - 1, min(len(pairs), SAMPLED_TENSORS)).round()
    return [pairs[int(place)] for place in places]


def gains_on_real_inputs(sample: Sample, inputs: Inputs) -> bool:
    """A quantizer may have spent its freedom on all tokens alike, or on the few with huge activations."""
    return any(_mean_log_ratio(sample, each) < 0 for each in (inputs, at_unit_length(inputs)))


def _mean_log_ratio(sample: Sample, inputs: Inputs) -> float:
    """Of the stored rows' error in their results, over that of ggml's plain rounding."""
    ratios = []
    for mapped, stored in sample:
        seen = {matrix: rows for (name, matrix), rows in inputs.items() if name == mapped.name}
        if not seen:
            continue
        matrix = max(seen, key=lambda number: len(seen[number]))
        start = matrix * mapped.rows_per_matrix
        stop = start + min(SAMPLED_ROWS, mapped.rows_per_matrix)
        weights = ggml.widen(mapped.read(start, stop))
        residuals = (decoded_rows(stored, start, stop) - weights, ggml_residual(stored.info.type, weights))
        own, plain = (
            np.square(each.reshape(weights.shape) @ seen[matrix].T).sum() + TINY for each in residuals
        )
        ratios.append(np.log(own / plain))
    return float(np.mean(ratios)) if ratios else 0.0

"""Whether a file that names an importance matrix was really rounded with one that suits this model.

A matrix trades plain error away, so `read_back` allows such a file more. But anybody can write the key. What
earns the wider margins is less error than ggml's plain rounding has, on the model's real inputs. Another
model's matrix gains nothing there, where a right one gains much.
"""

import math
from dataclasses import dataclass

import numpy as np

from ...convert.quantize.write import UNWEIGHED_TYPES
from ...formats.mapped import MappedModel, MappedTensor
from ...formats.output import Output, StoredTensor
from ...runtime import ggml
from .bounds import TINY, TYPICAL_ERROR, ggml_residual
from .compensation import Inputs, at_unit_length, decoded_rows

SAMPLED_TENSORS, SAMPLED_ROWS = 32, 32
# Where a right matrix takes off at least this share of the error, a file must have a third of that gain.
CLEAR_GAIN, LEAST_SHARE_OF_GAIN = 0.15, 1 / 3
# No column counts for less than this share of the mean.
LEAST_IMPORTANCE = 0.01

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


@dataclass(frozen=True)
class Gain:
    """Logarithms of an error over that of plain rounding: the file's, and that with a right matrix."""

    found: float
    right: float

    @property
    def is_earned(self) -> bool:
        return self.found < 0

    @property
    def is_of_another_model(self) -> bool:
        return self.right < math.log(1 - CLEAR_GAIN) and self.found > LEAST_SHARE_OF_GAIN * self.right


def measure_gain(sample: Sample, inputs: Inputs) -> Gain:
    """A quantizer may have spent its freedom on all tokens alike, or on the few with huge activations."""
    gains = [_gain(sample, each) for each in (inputs, at_unit_length(inputs))]
    return Gain(min(gain.found for gain in gains), max(gain.right for gain in gains))


def _gain(sample: Sample, inputs: Inputs) -> Gain:
    """Every second token makes the right matrix, and the others measure the errors."""
    found, right = [], []
    for mapped, stored in sample:
        seen = {matrix: rows for (name, matrix), rows in inputs.items() if name == mapped.name}
        matrix = max(seen, key=lambda number: len(seen[number]), default=None)
        if matrix is None or not seen[matrix][1::2].any():
            continue
        start = matrix * mapped.rows_per_matrix
        stop = start + min(SAMPLED_ROWS, mapped.rows_per_matrix)
        weights, squares = ggml.widen(mapped.read(start, stop)), np.square(seen[matrix][1::2]).mean(axis=0)
        residuals = (
            ggml_residual(stored.info.type, weights),
            decoded_rows(stored, start, stop) - weights,
            ggml_residual(stored.info.type, weights, squares + LEAST_IMPORTANCE * squares.mean()),
        )
        plain, of_file, with_matrix = (
            np.square(each.reshape(weights.shape) @ seen[matrix][::2].T).sum() + TINY for each in residuals
        )
        found.append(np.log(of_file / plain))
        right.append(np.log(with_matrix / plain))
    return Gain(float(np.mean(found or 0)), float(np.mean(right or 0)))

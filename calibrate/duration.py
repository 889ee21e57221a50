"""About how long calibrating takes, from the model's shapes and from how fast this machine multiplies."""

import math
import time

import numpy as np

from ..formats.mapped import MappedModel, MappedTensor

# Each in multiplications of this machine's BLAS. They are fitted to the runs in better-quants.md.
SAMPLING_A_WEIGHT, READING_A_WEIGHT, ROUNDING_A_WEIGHT = 2.2, 1.1, 2500
# The rounding `best` reads the text twice, and sums the drift beside the moments.
BEST_PASS = 3.5
PROBE_WIDTH, PROBES = 512, 5


def calibration_seconds(
    model: MappedModel, *, sampled: int, read: int, rounded_weights: int, shared_passes: int, best_passes: int
) -> float:
    """CPU seconds to write `sampled` tokens, to read `read` in each pass, and to round so many weights."""
    matrices = [tensor for tensor in model.tensors if len(tensor.shape) > 1]
    for_each_token = sum(_used_share(model, tensor) * math.prod(tensor.shape) for tensor in matrices)
    # Half of each symmetric product is computed, and about two tensors share an input.
    moments = sum(_used_matrices(model, tensor) * tensor.shape[-1] ** 2 / 3 for tensor in matrices)
    passes = shared_passes + BEST_PASS * best_passes
    multiplications = sampled * SAMPLING_A_WEIGHT * for_each_token
    multiplications += passes * read * (READING_A_WEIGHT * for_each_token + moments)
    multiplications += ROUNDING_A_WEIGHT * rounded_weights
    return multiplications / _multiplications_a_second()


def _used_share(model: MappedModel, tensor: MappedTensor) -> float:
    if tensor.name.endswith("embd.weight") and tensor.name != model.head:
        return 0  # It is only looked up.
    return _used_matrices(model, tensor) / math.prod(tensor.shape[:-2])


def _used_matrices(model: MappedModel, tensor: MappedTensor) -> int:
    if "_exps" in tensor.name:
        return int(model.setting("expert_used_count", 1))
    return math.prod(tensor.shape[:-2])


def _multiplications_a_second() -> float:
    square = np.ones((PROBE_WIDTH, PROBE_WIDTH), np.float32)
    other = square.copy()
    seconds = []
    for _ in range(PROBES):
        start = time.process_time()
        square @ other
        seconds.append(time.process_time() - start)
    return PROBE_WIDTH**3 / max(min(seconds), 1e-6)

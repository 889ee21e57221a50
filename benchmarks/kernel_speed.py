"""Each kernel beside ggml's quantizer, in millions of weights a second on one core."""

import sys
from functools import partial

import ml_dtypes
import numpy as np
from costs import cpu_seconds, print_table

from ggufpress.convert.quantize.kernels import catalogue
from ggufpress.runtime import ggml

TURNS = 5


def speeds(tensor_type, rows, importance):
    if not catalogue.has_kernel(tensor_type, importance is not None):
        return "", ""
    theirs = partial(ggml.quantize, tensor_type, rows.astype(np.float32), importance)
    ours = partial(catalogue.quantize, tensor_type, rows, importance)
    # This also builds ggml's tables and compiles ours, so that neither is timed.
    if not np.array_equal(theirs(), ours()) and not ggml.fuses_multiply_add():
        sys.exit(f"The {tensor_type} kernel differs from ggml")
    # Taken in turns, so that a slow spell of the machine does not fall on one side alone.
    slow, fast = np.min([[cpu_seconds(theirs), cpu_seconds(ours)] for _ in range(TURNS)], axis=0)
    return f"{rows.size / slow / 1e6:.1f}", f"{rows.size / fast / 1e6:.0f} ({slow / fast:.1f}×)"


def main():
    random = np.random.default_rng(0)
    rows = random.normal(0, 0.02, (512, 2048)).astype(ml_dtypes.bfloat16)
    importance = random.lognormal(0, 1, 2048).astype(np.float32)
    table = [
        (tensor_type, *speeds(tensor_type, rows, None), *speeds(tensor_type, rows, importance))
        for tensor_type in sys.argv[1:] or catalogue.KERNELS
    ]
    print_table(("M weights/s", "ggml", "Ours", "ggml, with importance", "Ours"), table)


if __name__ == "__main__":
    main()

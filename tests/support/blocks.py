"""Weights that are hard to quantize. Run as a program, it compares the named kernels with ggml's on them."""

import sys

import numpy as np

from ggufpress.runtime import ggml

SHAPES = {
    "normal": lambda random, size: random.normal(size=size),
    "heavy tails": lambda random, size: random.standard_cauchy(size),
    "zeros": lambda random, size: random.choice([0.0, -0.0], size),
    "constant": lambda random, size: np.full(size, random.normal()),
    "almost constant": lambda random, size: random.normal() * (1 + random.integers(0, 3, size) * 2.0**-22),
    "ties": lambda random, size: random.integers(-32, 33, size) / 2,
    "signs": lambda random, size: random.choice([-1.0, 1.0], size),
    "sparse": lambda random, size: random.normal(size=size) * (random.random(size) < 0.05),
    "one sign": lambda random, size: random.normal() * random.uniform(0.5, 1, size),
    "many sizes": lambda random, size: random.normal(size=size) * 10 ** random.uniform(-9, 0, size),
}
IMPORTANCE = {
    "usual": lambda random, size: random.lognormal(0, 2, size),
    "extreme": lambda random, size: 10 ** random.uniform(-12, 12, size),
    "sparse": lambda random, size: random.random(size) * (random.random(size) < 0.1),
    "zeros": lambda random, size: np.zeros(size),
}


def hard_rows(random, shape, kinds, exponents, run=32):
    """Each run of weights has one of the `kinds`, at 10 to the power of one of the `exponents`."""
    runs = [
        SHAPES[random.choice(kinds)](random, run) * 10.0 ** random.choice(exponents)
        for _ in range(shape[0] * shape[1] // run)
    ]
    return np.concatenate(runs).clip(-3e38, 3e38).astype(np.float32).reshape(shape)


def assert_same_blocks(tensor_type, rows, importance=None):
    """A block with a scale that is not finite need only be so on both sides: the build refuses it."""
    from ggufpress.convert.quantize.kernels import catalogue
    from ggufpress.formats.tensor_types import block_weights

    if not catalogue.has_kernel(tensor_type, importance is not None):
        assert tensor_type.startswith(("IQ1", "IQ2_X"))
        return
    count = rows.size // block_weights(tensor_type)
    ours = catalogue.quantize(tensor_type, rows, importance).reshape(count, -1)
    theirs = ggml.quantize(tensor_type, rows, importance).reshape(count, -1)
    for index in np.flatnonzero((ours != theirs).any(axis=1)):
        if ggml.misplaces_groups(tensor_type, rows.reshape(count, -1)[index]):
            continue
        finite = [ggml.is_finite(tensor_type, side[index]) for side in (ours, theirs)]
        assert not any(finite), f"{tensor_type}, block {index}:\n{ours[index]}\n{theirs[index]}"


if __name__ == "__main__":
    random = np.random.default_rng(0)
    rows = hard_rows(random, (37, 768), list(SHAPES), [-40, -8, -2, 0])
    for name in sys.argv[1:]:
        tensor_type, weighted, _ = name.partition("+")
        assert_same_blocks(tensor_type, rows, random.random(768, np.float32) if weighted else None)

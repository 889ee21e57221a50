"""Products on ggml's CPU backend, which takes the calls that a GPU's would get.

With GGUFPRESS_CHILD_GPU_LAYERS=0 in the environment, each GPU of the runtime is tested too.
"""

import os

import numpy as np
import pytest

from ggufpress.core.errors import AccessError
from ggufpress.recipes.options import parse_options
from ggufpress.runtime import gpu
from ggufpress.runtime.choice import current_runtime, using
from ggufpress.runtime.gpu import BATCH_TOKENS, GpuMultiplier
from ggufpress.runtime.library import GPU_LAYERS, devices, llama, runtime_child

TOKENS = 2 * BATCH_TOKENS + 77


@pytest.fixture(scope="module")
def multipliers():
    return [GpuMultiplier(llama().ggml_backend_dev_name(device).decode(), [(64, 96)]) for device in devices()]


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def test_rows_of_any_size_are_multiplied(multipliers):
    inputs, weights = normal(TOKENS, 96), normal(40, 96)
    sizes = np.resize(np.float32([1e7, 1, 1e-7]), (TOKENS, 1))
    inputs[5] = 0
    for multiplier in multipliers:
        result = np.full((TOKENS, 40), np.nan, np.float32)
        with multiplier.holding(weights) as multiply:
            multiply(inputs * sizes, result)
        np.testing.assert_allclose(result / sizes, inputs @ weights.T, atol=0.05)


@pytest.mark.parametrize("tokens", [0, 1, TOKENS])
def test_cross_products_sum_over_all_batches(multipliers, tokens):
    left, other = normal(tokens, 96), normal(tokens, 40)
    for multiplier in multipliers:
        for right in (left, other):
            found = multiplier.cross_products(left, right)
            np.testing.assert_allclose(found, left.T @ right, rtol=0.002, atol=0.3)


@pytest.mark.parametrize("factor", [1.1, np.nan])
def test_a_device_that_multiplies_wrongly_stops_the_build(multipliers, monkeypatch, factor):
    upload, rows = gpu._upload, normal(64, 96)
    monkeypatch.setattr(gpu, "_upload", lambda tensor, values: upload(tensor, values * np.float32(factor)))
    with pytest.raises(AccessError, match="differs from the CPU's"):
        multipliers[0].cross_products(rows, rows)
    with multipliers[0].holding(rows) as multiply, pytest.raises(AccessError, match="differs from the CPU's"):
        multiply(rows, np.empty((64, 64), np.float32))


def test_a_device_without_room_is_refused_at_once():
    with pytest.raises(MemoryError):
        GpuMultiplier("CPU", [(1, 1 << 26)])


@pytest.mark.parametrize(
    ("given", "for_products", "for_layers"), [(None, "0", ""), (0, "", ""), (-1, "0", "-1")]
)
def test_only_calibration_sees_a_gpu_unasked_and_nothing_does_with_no_layers(given, for_products, for_layers):
    layers = parse_options({"gpu_layers": given}, "convert").gpu_layers
    for use, expected in (("products", for_products), ("layers", for_layers), ("nothing", "")):
        with using(current_runtime(), layers), runtime_child(gpu=use) as child:
            assert child.call(os.getenv, GPU_LAYERS) == expected

"""Compensated rounding gives blocks that ggml decodes, with less error in a matrix's outputs."""

import numpy as np
import pytest

from ggufpress.convert.quantize.block_layouts import LAYOUTS
from ggufpress.convert.quantize.compensated import Factor, round_rows
from ggufpress.convert.quantize.kernels.feedback import round_block, searches
from ggufpress.formats.tensor_types import block_weights
from ggufpress.runtime import ggml

RANDOM = np.random.default_rng(0)
WIDTH = 512
WEIGHTS = RANDOM.normal(size=(70, WIDTH)).astype(np.float32)
# As in a real model: a few directions and a few columns carry much of the inputs.
MIXING = (
    RANDOM.normal(size=(WIDTH, WIDTH))
    / np.arange(1, WIDTH + 1)[:, None] ** 0.6
    * RANDOM.lognormal(0, 0.5, WIDTH)
)
SEEN, UNSEEN = (RANDOM.normal(size=(2, 4096, WIDTH)) @ MIXING).astype(np.float32)
MOMENTS = SEEN.T @ SEEN


def output_error(tensor_type, data):
    return np.square(UNSEEN @ (ggml.dequantize(tensor_type, data).reshape(WEIGHTS.shape) - WEIGHTS).T).sum()


@pytest.mark.parametrize("tensor_type", LAYOUTS)
def test_ggml_decodes_a_block_to_the_weights_that_the_kernel_meant(tensor_type):
    size = block_weights(tensor_type)
    # Groups of very different sizes, some of them off centre, use every bit of the scales and the mins.
    random = np.random.default_rng(1)
    spreads, centres = random.uniform(0.02, 1, (2, size // 16, 1, 64)).astype(np.float32)
    weights = (random.normal(centres - 0.5, 1, (size // 16, 16, 64)) * spreads).reshape(size, 64)
    order = Factor.of(MOMENTS[:size, :size], size, len(SEEN)).order
    errors = weights[order].astype(np.float32)
    nothing = np.zeros((size, size), np.float32)
    layout = LAYOUTS[tensor_type]
    [trials] = searches(layout, thorough=False)
    blocks = round_block(layout, errors, np.zeros_like(errors), nothing, np.ones(size), order, trials)
    decoded = ggml.dequantize(tensor_type, ggml.as_bytes(blocks)).reshape(64, size)
    np.testing.assert_allclose(decoded.T[order], weights[order] - errors, atol=1e-5)
    plain = ggml.dequantize(tensor_type, ggml.quantize(tensor_type, weights.T.astype(np.float32)))
    assert np.square(errors).sum() < 1.1 * np.square(plain.reshape(64, size) - weights.T).sum()


@pytest.mark.parametrize("threads", [1, 3])
def test_the_factor_gives_the_damped_moments_back_and_solves_with_them(threads):
    inputs = np.random.default_rng(2).normal(size=(2000, 1280)).astype(np.float32) * np.linspace(1, 9, 1280)
    moments = (inputs.T @ inputs).astype(np.float32)
    factor = Factor.of(moments, 256, len(inputs), threads)
    assert not np.tril(factor.upper, -1).any()
    places = np.argsort(factor.order)
    damped = (factor.upper @ factor.upper.T * factor.unit)[np.ix_(places, places)]
    off_diagonal = ~np.eye(len(moments), dtype=bool)
    np.testing.assert_allclose(damped[off_diagonal], moments[off_diagonal], atol=1e-5 * moments.max())
    assert (damped.diagonal() > moments.diagonal()).all()
    np.testing.assert_allclose(factor.solve(damped[:5]), np.eye(1280)[:5], atol=1e-4)
    assert np.array_equal(factor.upper, Factor.of(moments, 256, len(inputs)).upper)


@pytest.mark.parametrize("tensor_type", [*LAYOUTS, "IQ3_S", "IQ3_XXS", "IQ2_XS"])
def test_unseen_inputs_get_less_error_than_with_ggml_and_its_matrix(tensor_type):
    ours = round_rows(
        tensor_type, WEIGHTS, Factor.of(MOMENTS, block_weights(tensor_type), len(SEEN)), ggml.quantize
    )
    theirs = ggml.quantize(tensor_type, WEIGHTS, MOMENTS.diagonal() / len(SEEN))
    ratio = output_error(tensor_type, ours) / output_error(tensor_type, theirs)
    assert ratio < (0.6 if tensor_type in LAYOUTS else 0.85)


@pytest.mark.parametrize("tensor_type", ["Q2_K", "Q3_K", "Q4_K", "IQ4_XS", "Q5_K", "Q6_K"])
def test_a_thorough_search_gives_less_error_on_unseen_inputs(tensor_type):
    factor = Factor.of(MOMENTS, 256, len(SEEN))
    usual, thorough = (
        output_error(tensor_type, round_rows(tensor_type, WEIGHTS, factor, ggml.quantize, thorough))
        for thorough in (False, True)
    )
    assert thorough < 0.995 * usual


@pytest.mark.parametrize("tensor_type", ["Q4_0", "Q4_K", "IQ4_XS"])
def test_rows_of_zeros_and_columns_without_input_stay_finite(tensor_type):
    rows, moments = WEIGHTS.copy(), MOMENTS.copy()
    rows[3], moments[:300], moments[:, :300] = 0, 0, 0
    data = round_rows(
        tensor_type, rows, Factor.of(moments, block_weights(tensor_type), len(SEEN)), ggml.quantize
    )
    decoded = ggml.dequantize(tensor_type, data).reshape(rows.shape)
    assert not decoded[3].any()
    assert np.square(decoded - rows).mean() < 0.05

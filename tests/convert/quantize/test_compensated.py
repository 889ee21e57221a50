"""Compensated rounding gives blocks that ggml decodes, with less error in a matrix's outputs."""

import numpy as np
import pytest

from ggufpress.convert.quantize.block_layouts import LAYOUTS, read_numbers, with_numbers
from ggufpress.convert.quantize.compensated import Factor, round_rows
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
def test_a_layout_finds_the_levels_and_scales_that_ggml_decodes(tensor_type):
    layout, data = LAYOUTS[tensor_type], ggml.quantize(tensor_type, WEIGHTS)
    blocks = data.reshape(WEIGHTS.size // len(layout.levels), -1)
    levels = read_numbers(blocks, layout.levels, layout.signed_levels)
    steps = blocks[:, layout.unit : layout.unit + 2].copy().view(np.float16).astype(np.float32)
    if layout.scales is not None:
        steps = steps * (
            read_numbers(blocks, layout.scales, layout.signed_scales).astype(int) - layout.scale_zero
        )
    lowest = with_numbers(blocks, layout.levels, np.zeros_like(levels), layout.signed_levels)
    rise = ggml.dequantize(tensor_type, data) - ggml.dequantize(tensor_type, lowest.reshape(-1))
    values = np.array(layout.values)[levels] - layout.values[0]
    expected = values.reshape(len(blocks), layout.groups, -1) * steps[..., None]
    np.testing.assert_allclose(rise, expected.reshape(-1), atol=1e-5)


@pytest.mark.parametrize("tensor_type", [*LAYOUTS, "IQ3_S", "IQ3_XXS", "IQ2_XS"])
def test_unseen_inputs_get_less_error_than_with_ggml_and_its_matrix(tensor_type):
    ours = round_rows(tensor_type, WEIGHTS, Factor.of(MOMENTS, tensor_type, len(SEEN)), ggml.quantize)
    theirs = ggml.quantize(tensor_type, WEIGHTS, MOMENTS.diagonal() / len(SEEN))
    ratio = output_error(tensor_type, ours) / output_error(tensor_type, theirs)
    assert ratio < (0.6 if tensor_type in LAYOUTS else 0.85)


@pytest.mark.parametrize("tensor_type", ["Q4_0", "Q4_K", "IQ4_XS"])
def test_rows_of_zeros_and_columns_without_input_stay_finite(tensor_type):
    rows, moments = WEIGHTS.copy(), MOMENTS.copy()
    rows[3], moments[:300], moments[:, :300] = 0, 0, 0
    data = round_rows(tensor_type, rows, Factor.of(moments, tensor_type, len(SEEN)), ggml.quantize)
    decoded = ggml.dequantize(tensor_type, data).reshape(rows.shape)
    assert not decoded[3].any()
    assert np.square(decoded - rows).mean() < 0.05

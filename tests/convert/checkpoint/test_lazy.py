"""Lazy tensors give, for any range of rows, what numpy gives for the whole."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from ggufpress.convert.checkpoint.lazy import Lazy, stacked

SIDES = st.integers(1, 6)


def lazy(values, reads):
    rows = values.reshape(-1, values.shape[-1])

    def read(start, stop):
        reads.append(stop - start)
        return rows[start:stop]

    return Lazy(values.shape, "source", read)


def numbered(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


@given(st.data(), SIDES, SIDES, SIDES)
def test_any_chain_of_operations(data, count, height, width):
    values = numbered(count, height, width)
    tensor = stacked(count, [lazy(matrix, []) for matrix in values].__getitem__)
    for step in data.draw(
        st.lists(st.sampled_from(["rows", "columns", "turn", "reshape", "scale"]), max_size=4)
    ):
        count, height, width = values.shape
        if step == "rows":
            order = data.draw(st.lists(st.integers(0, height - 1), min_size=1, max_size=8))
            tensor, values = tensor.outputs(order, step), values[:, order]
        elif step == "columns":
            order = data.draw(st.permutations(range(width)))
            tensor, values = tensor.columns(order, step), values[:, :, order]
        elif step == "turn":
            tensor, values = tensor.transposed(), values.swapaxes(1, 2)
        elif step == "reshape":
            tensor, values = tensor.reshaped(height, width, count), values.reshape(height, width, count)
        else:
            tensor, values = tensor.times(numbered(height)).plus(1), values * numbered(height, 1) + 1
    rows = values.reshape(-1, values.shape[-1])
    start = data.draw(st.integers(0, len(rows) - 1))
    stop = data.draw(st.integers(start + 1, len(rows)))
    assert tensor.shape == values.shape
    assert tensor.read(start, stop).flags.c_contiguous
    np.testing.assert_array_equal(tensor.read(start, stop), rows[start:stop])


def test_a_transposed_matrix_is_read_once_for_all_its_chunks():
    reads = []
    tensor = lazy(numbered(3, 10, 40), reads).transposed()
    for start in range(0, 120, 8):
        tensor.read(start, start + 8)
    assert reads == [10, 10, 10]


def test_a_chunk_of_stacked_or_fused_experts_reads_only_its_own_rows():
    reads = []
    stacked(50, lambda n: lazy(numbered(20, 4), reads)).read(205, 210)
    lazy(numbered(50, 40, 4), reads).outputs(range(20, 40), "second half").read(205, 210)
    assert reads == [5, 5]

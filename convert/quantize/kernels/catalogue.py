"""The kernel of each type, behind the same call as ggml's quantizer."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numpy.typing import NDArray

from ....formats.tensor_types import block_weights, byte_count
from ....runtime.ggml import Bytes, Floats
from . import k_affine, k_symmetric, linear, nonlinear, tiles
from .compiled import COMPILING, compiled
from .lanes import LANES

# Without and with importance values. Q8_0 has no use for them.
KERNELS = {
    "Q2_K": (k_affine.q2_k, k_affine.q2_k_weighted),
    "Q3_K": (k_symmetric.q3_k, k_symmetric.q3_k_weighted),
    "Q4_K": (k_affine.q4_k, k_affine.q4_k_weighted),
    "Q5_K": (k_affine.q5_k, k_affine.q5_k_weighted),
    "Q6_K": (k_symmetric.q6_k, k_symmetric.q6_k_weighted),
    "IQ4_NL": (nonlinear.iq4_nl, nonlinear.iq4_nl_weighted),
    "IQ4_XS": (nonlinear.iq4_xs, nonlinear.iq4_xs_weighted),
    "Q4_0": (linear.q4_0, linear.q4_0_weighted),
    "Q4_1": (linear.q4_1, linear.q4_1_weighted),
    "Q5_0": (linear.q5_0, linear.q5_0_weighted),
    "Q5_1": (linear.q5_1, linear.q5_1_weighted),
    "Q8_0": (linear.q8_0, linear.q8_0),
}
# With importance values, a block of these types depends on its whole row.
ROW_VARIANCE_TYPES = ("Q4_0", "Q4_1", "Q5_0", "Q5_1")
STORED = {"float32": tiles.F32, "float16": tiles.F16, "bfloat16": tiles.BF16}


def quantize(tensor_type: str, rows: NDArray[Any], importance: Floats | None = None) -> Bytes:
    """The bytes of finite 2-D `rows`. `importance` has one value for each column."""
    size = byte_count(tensor_type, rows.size)
    rows = np.ascontiguousarray(rows if len(rows) >= LANES else np.resize(rows, (LANES, rows.shape[1])))
    block, width = block_weights(tensor_type), rows.shape[1]
    data = np.empty(byte_count(tensor_type, rows.size), np.uint8)
    variances = None
    if importance is not None:
        importance = np.resize(importance, width + LANES * block)
        if tensor_type in ROW_VARIANCE_TYPES:
            variances = np.empty(len(rows), np.float32)
            _run(tiles.row_variances, rows, STORED[rows.dtype.name], len(rows), width, variances)
            variances = variances.repeat(width // block)
    with COMPILING:
        kernel = compiled(KERNELS[tensor_type][importance is not None], tiles.KERNEL_SIGNATURE)
    source = (rows, STORED[rows.dtype.name], rows.size // block, block)
    weights = (importance, width // block, variances)
    _run(tiles.run_tiles, kernel.address, *source, *weights, data, byte_count(tensor_type, block))
    return data[:size]


def _run(function: Callable[..., None], *arguments: NDArray[Any] | int | None) -> None:
    with COMPILING:
        native = compiled(function, types.void(*[types.intp] * len(arguments)))
    native.ctypes(*(item.ctypes.data if isinstance(item, np.ndarray) else item or 0 for item in arguments))

"""The kernel of each type, behind the same call as ggml's quantizer."""

import platform
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numpy.typing import NDArray

from ....formats.tensor_types import block_weights, byte_count
from ....runtime.ggml import Bytes, Floats
from . import k_affine, k_symmetric, linear, nonlinear, signed_grids, ternary_grids, tiles
from .codebooks import GRIDS, codebook
from .compiled import COMPILING, compiled
from .lanes import LANES

# Without and with importance values. Q8_0 has no use for them, and three types cannot do without.
KERNELS: dict[str, tuple[Callable[..., None] | None, Callable[..., None]]] = {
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
    "IQ1_S": (None, ternary_grids.iq1_s_weighted),
    "IQ1_M": (ternary_grids.iq1_m, ternary_grids.iq1_m_weighted),
    "IQ2_XXS": (None, signed_grids.iq2_xxs_weighted),
    "IQ2_XS": (None, signed_grids.iq2_xs_weighted),
    "IQ2_S": (signed_grids.iq2_s, signed_grids.iq2_s_weighted),
    "IQ3_XXS": (signed_grids.iq3_xxs, signed_grids.iq3_xxs_weighted),
    "IQ3_S": (signed_grids.iq3_s, signed_grids.iq3_s_weighted),
}
# With importance values, a block of these types depends on its whole row.
ROW_VARIANCE_TYPES = ("Q4_0", "Q4_1", "Q5_0", "Q5_1")
STORED = {"float32": tiles.F32, "float16": tiles.F16, "bfloat16": tiles.BF16}


def has_kernel(tensor_type: str, weighted: bool) -> bool:
    # ggml sorts with qsort for these. Outside glibc that may swap equal weights, which changes some bytes.
    if tensor_type in ("IQ1_S", "IQ1_M") and platform.libc_ver()[0] != "glibc":
        return False
    return tensor_type in KERNELS and KERNELS[tensor_type][weighted] is not None


def prepared(tensor_type: str, weighted: bool) -> tuple[int, NDArray[np.int32] | None]:
    """The address of the compiled kernel, and its codebook if it needs one."""
    with COMPILING:
        kernel = KERNELS[tensor_type][weighted]
        if tensor_type in GRIDS:
            return compiled(kernel, tiles.GRID_KERNEL_SIGNATURE).address, codebook(tensor_type)
        return compiled(kernel, tiles.KERNEL_SIGNATURE).address, None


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
    address, book = prepared(tensor_type, importance is not None)
    source = (rows, STORED[rows.dtype.name], rows.size // block, block)
    weights = (importance, width // block, variances)
    _run(tiles.run_tiles, address, book, *source, *weights, data, byte_count(tensor_type, block))
    return data[:size]


def _run(function: Callable[..., None], *arguments: NDArray[Any] | int | None) -> None:
    with COMPILING:
        native = compiled(function, types.void(*[types.intp] * len(arguments)))
    native.ctypes(*(item.ctypes.data if isinstance(item, np.ndarray) else item or 0 for item in arguments))

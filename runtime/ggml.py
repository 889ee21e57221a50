"""ggml's own quantizers and dequantizers. They load no model, so they run in this process."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..core.errors import SourceError
from ..formats.tensor_types import block_weights, byte_count
from .binding import Binding
from .choice import current_runtime
from .install import Runtime

Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]

STORED_TYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}


def ggml() -> Any:
    """The ggml of the runtime in use, without libllama and its backends."""
    return _bind(current_runtime())


@cache
def _bind(runtime: Runtime) -> Binding:
    return Binding(runtime.ggml_library, [runtime.ggml_headers / "ggml.h"])


def type_id(tensor_type: str) -> int:
    """Asked of the headers, since ggml aborts on a type that is newer than itself."""
    return int(getattr(ggml(), f"GGML_TYPE_{tensor_type}"))


def aborts_without_importance(tensor_type: str) -> bool:
    return bool(ggml().ggml_quantize_requires_imatrix(type_id(tensor_type)))


def quantize(tensor_type: str, rows: NDArray[Any], importance: Floats | None = None) -> Bytes:
    """The bytes of finite 2-D `rows`. `importance` has one value for each column."""
    if importance is None and aborts_without_importance(tensor_type):
        raise ValueError(f"{tensor_type} needs importance values")
    values = widen(rows)
    data = np.empty(byte_count(tensor_type, values.size), np.uint8)
    weights = None if importance is None else importance.ctypes.data
    ggml().ggml_quantize_chunk(
        type_id(tensor_type), values.ctypes.data, data.ctypes.data, 0, *values.shape, weights
    )
    return data


def misplaces_groups(tensor_type: str, rows: NDArray[Any]) -> bool:
    """After 32 zeros, ggml's IQ3_S writes the rest of the block one group too early, which ruins it."""
    return tensor_type == "IQ3_S" and not rows.reshape(-1, 32).any(axis=1).all()


def dequantize(tensor_type: str, data: Bytes, out: Floats | None = None) -> Floats:
    """The weights that `data` holds, in one dimension: at the start of `out`, if they need a buffer."""
    if tensor_type == "F32":
        return data.view(np.float32)
    if tensor_type == "I32":
        return data.view(np.int32).astype(np.float32)
    to_float = (
        ggml().ggml_type_traits.from_address(ggml().ggml_get_type_traits(type_id(tensor_type))).to_float
    )
    if not to_float:
        raise SourceError(f"ggml cannot decode the type {tensor_type}.", "Convert the model to another type.")
    block = block_weights(tensor_type)
    count = data.size // byte_count(tensor_type, block) * block
    values = np.empty(count, np.float32) if out is None else out[:count].reshape(count)
    to_float(data.ctypes.data, values.ctypes.data, count)
    return values


def widen(rows: NDArray[Any], out: Floats | None = None) -> Floats:
    """float32, float16 or bfloat16 as float32. ggml does this several times faster than numpy."""
    return dequantize(STORED_TYPES[rows.dtype.name], as_bytes(rows), out).reshape(rows.shape)


def as_bytes(array: NDArray[Any]) -> Bytes:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def is_finite(tensor_type: str, data: Bytes) -> bool:
    """Whether every value or block scale is finite: the test that llama-quantize applies."""
    return bool(ggml().ggml_validate_row_data(type_id(tensor_type), data.ctypes.data, data.size))


def fuses_multiply_add() -> bool:
    """Whether ggml's compiler fused `x * inverse + 8.5` in Q4_0, as compilers for ARM do by default."""
    rows = np.zeros((64, 32), np.float32)
    rows[:, 0] = np.linspace(-1, -2, len(rows))
    # Each second weight lies on the border of levels 0 and 1, where one rounding more or less shows.
    scales = rows[:, 0] / -8
    rows[:, 1] = scales * -7.5
    unfused = (rows[:, 1] * (1 / scales) + 8.5).astype(np.uint8)
    return not np.array_equal(quantize("Q4_0", rows).reshape(len(rows), -1)[:, 3] & 0xF, unfused)

"""Calibration's products on a GPU, through the runtime's own backend. For use in a child process.

The GPU holds one matrix and a batch of tokens at a time, so the model need not fit there.
"""

import ctypes
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ..core.errors import AccessError
from .ggml import Floats
from .library import devices, llama
from .multiplier import Multiply

BATCH_TOKENS = 2048
MOST_TENSORS = 32
SHORTEST_ROW = 1e-20
# For the backend's own buffers, such as those of cuBLAS.
SPARE_BYTES = 1 << 29
# A sample of each product is computed on the CPU too. GPUs keep 10 bits of each factor, or more.
SAMPLED, MOST_ERROR = 8, 0.02
ADVICE = "Pass --gpu-layers 0 to calibrate on the CPU."


@dataclass(frozen=True)
class Gpu:
    """`name` is ggml's, such as CUDA0."""

    name: str
    description: str
    free_bytes: int


def emptiest_gpu() -> Gpu | None:
    """One that is built into the CPU does not count, as it is seldom faster."""
    api = llama()
    found = []
    for device in devices():
        if api.ggml_backend_dev_type(device) == api.GGML_BACKEND_DEVICE_TYPE_GPU:
            free, total = ctypes.c_size_t(), ctypes.c_size_t()
            api.ggml_backend_dev_memory(device, ctypes.byref(free), ctypes.byref(total))
            name, description = api.ggml_backend_dev_name(device), api.ggml_backend_dev_description(device)
            found.append(Gpu(name.decode(), description.decode(), free.value))
    return max(found, key=lambda gpu: gpu.free_bytes, default=None)


def needed_bytes(widest: int, held_weights: int) -> int:
    """For matrices whose sides are at most so long. Moments are held as a sum and as one batch's part."""
    return 4 * (2 * widest**2 + 4 * BATCH_TOKENS * widest + held_weights) + SPARE_BYTES


class GpuMultiplier:
    def __init__(self, name: str) -> None:
        api = llama()
        self._backend = api.ggml_backend_dev_init(api.ggml_backend_dev_by_name(name.encode()), None)
        if not self._backend:
            raise AccessError(f"The GPU {name} does not start.", ADVICE)
        self._allocator = api.ggml_gallocr_new(api.ggml_backend_get_default_buffer_type(self._backend))
        self._lock = threading.Lock()

    @contextmanager
    def holding(self, weights: Floats) -> Iterator[Multiply]:
        sample = _spread(weights)

        def multiply(inputs: Floats, result: Floats) -> None:
            for first in range(0, len(inputs), BATCH_TOKENS):
                batch = slice(first, first + BATCH_TOKENS)
                self._compute(partial(_weighted, held), [inputs[batch]], result[batch])
            _require_right(_spread(_spread(result).T).T, _spread(inputs), sample)

        with self._tensor(*weights.shape) as held:
            with self._lock:
                _upload(held, weights)
            yield multiply

    def cross_products(self, left: Floats, right: Floats) -> Floats:
        result = np.empty((left.shape[1], right.shape[1]), np.float32)
        factors = [left] if left is right else [left, right]
        with self._tensor(*result.shape) as total:
            for first in range(0, len(left), BATCH_TOKENS):
                batches = [each[first : first + BATCH_TOKENS] for each in factors]
                self._compute(partial(_add_cross_products, total), batches)
            with self._lock:
                _download(total, result)
        _require_right(_spread(_spread(result).T).T, _spread(left.T), _spread(right.T))
        return result

    @contextmanager
    def _tensor(self, rows: int, columns: int) -> Iterator[int]:
        """Zeros in the GPU's memory."""
        api = llama()
        with _context() as context:
            tensor = api.ggml_new_tensor_2d(context, api.GGML_TYPE_F32, columns, rows)
            with self._lock:
                buffer = api.ggml_backend_alloc_ctx_tensors(context, self._backend) or _out_of_memory()
                api.ggml_backend_buffer_clear(buffer, 0)
            try:
                yield tensor
            finally:
                with self._lock:
                    api.ggml_backend_buffer_free(buffer)

    def _compute(self, build: Callable[..., int], arrays: list[Floats], result: Floats | None = None) -> None:
        """`build` makes the last node from a context and a tensor for each of the arrays."""
        api = llama()
        with self._lock, _context() as context:
            inputs = [
                api.ggml_new_tensor_2d(context, api.GGML_TYPE_F32, *each.shape[::-1]) for each in arrays
            ]
            for tensor in inputs:
                api.ggml_set_input(tensor)
            last, graph = build(context, *inputs), api.ggml_new_graph_custom(context, MOST_TENSORS, False)
            api.ggml_build_forward_expand(graph, last)
            if not api.ggml_gallocr_alloc_graph(self._allocator, graph):
                _out_of_memory()
            for tensor, array in zip(inputs, arrays, strict=True):
                _upload(tensor, array)
            if api.ggml_backend_graph_compute(self._backend, graph) != api.GGML_STATUS_SUCCESS:
                raise AccessError("The GPU failed to multiply two matrices.", ADVICE)
            if result is not None:
                _download(last, result)


def _weighted(weights: int, context: int, inputs: int) -> int:
    """Vulkan and Metal multiply in F16, which some activations overflow. So rows go in at unit length."""
    api = llama()
    lengths = api.ggml_sqrt(context, api.ggml_sum_rows(context, api.ggml_sqr(context, inputs)))
    lengths = api.ggml_clamp(context, lengths, SHORTEST_ROW, np.finfo(np.float32).max)
    product = _product(context, weights, api.ggml_div(context, inputs, lengths))
    return int(api.ggml_mul(context, product, lengths))


def _add_cross_products(total: int, context: int, *factors: int) -> int:
    api = llama()
    transposed = [api.ggml_cont(context, api.ggml_transpose(context, factor)) for factor in factors]
    return int(api.ggml_add_inplace(context, total, _product(context, transposed[-1], transposed[0])))


def _product(context: int, columns: int, rows: int) -> int:
    """Each of the `rows` times each of the `columns`, summed in 32 bits."""
    api = llama()
    product: int = api.ggml_mul_mat(context, columns, rows)
    set_precision = api.ggml_prec_set_acc if api.has("ggml_prec_set_acc") else api.ggml_mul_mat_set_prec
    set_precision(product, api.GGML_PREC_F32)
    return product


@contextmanager
def _context() -> Iterator[int]:
    """It describes tensors, and holds none of their values."""
    api = llama()
    size = MOST_TENSORS * api.ggml_tensor_overhead() + api.ggml_graph_overhead_custom(MOST_TENSORS, False)
    context = api.ggml_init(api.ggml_init_params(mem_size=size, no_alloc=True))
    try:
        yield context
    finally:
        api.ggml_free(context)


def _upload(tensor: int, values: Floats) -> None:
    values = np.ascontiguousarray(values)
    llama().ggml_backend_tensor_set(tensor, values.ctypes.data, 0, values.nbytes)


def _download(tensor: int, target: Floats) -> None:
    llama().ggml_backend_tensor_get(tensor, target.ctypes.data, 0, target.nbytes)


def _spread(rows: Floats) -> Floats:
    return rows[:: max(1, len(rows) // SAMPLED)]


def _require_right(found: Floats, rows: Floats, columns: Floats) -> None:
    """Activations that are not finite are the model's fault, and are reported as such."""
    rows, columns = rows.astype(np.float64), columns.astype(np.float64)
    expected = rows @ columns.T
    # Where the terms of a sum cancel, its error still follows their size.
    size = np.linalg.norm(expected) + np.sqrt(np.sum(np.square(rows) @ np.square(columns).T))
    if np.isfinite(size) and not np.linalg.norm(found - expected) <= MOST_ERROR * size:
        raise AccessError("The GPU's product of two matrices differs from the CPU's.", ADVICE)


def _out_of_memory() -> Any:
    raise AccessError("The GPU's memory has become too full to calibrate there.", ADVICE)

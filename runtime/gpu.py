"""Calibration's products on a GPU, through the runtime's own backend. For use in a child process.

The GPU holds one matrix and a batch of tokens at a time, so the model need not fit there.
"""

import ctypes
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np

from ..core.errors import AccessError
from .ggml import Floats
from .library import devices, llama
from .multiplier import Multiply

BATCH_TOKENS = 2048
MOST_TENSORS = 32
SHORTEST_ROW = 1e-20
# A sample of each product is computed on the CPU too. GPUs keep 10 bits of each factor, or more.
SAMPLED, MOST_ERROR = 8, 0.02
ADVICE = "Pass --gpu-layers 0 to calibrate on the CPU."

# Rows and columns.
Shape = tuple[int, int]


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


class GpuMultiplier:
    """All of its memory is taken at the start, so that a full GPU shows before any work is done."""

    def __init__(self, name: str, shapes: Collection[Shape]) -> None:
        """For weights of these shapes. Raises `MemoryError` if the GPU cannot take one of them."""
        api = llama()
        self._backend = api.ggml_backend_dev_init(api.ggml_backend_dev_by_name(name.encode()), None)
        if not self._backend:
            raise AccessError(f"The GPU {name} does not start.", ADVICE)
        self._allocator = api.ggml_gallocr_new(api.ggml_backend_get_default_buffer_type(self._backend))
        # It holds one weight, or one sum of cross products.
        largest = max(max(rows, columns) * columns for rows, columns in shapes)
        self._buffer = api.ggml_backend_alloc_buffer(self._backend, 4 * largest)
        self._buffer_lock, self._backend_lock = threading.Lock(), threading.Lock()
        if not self._buffer or not all(self._reserve(*shape) for shape in shapes):
            api.ggml_backend_buffer_free(self._buffer)
            api.ggml_gallocr_free(self._allocator)
            raise MemoryError

    @contextmanager
    def holding(self, weights: Floats) -> Iterator[Multiply]:
        sample = _spread(weights)

        def multiply(inputs: Floats, result: Floats) -> None:
            for first in range(0, len(inputs), BATCH_TOKENS):
                batch = slice(first, first + BATCH_TOKENS)
                self._compute(partial(_weighted, held), [inputs[batch]], result[batch])
            _require_right(result, _spread(inputs), sample)

        with self._held(*weights.shape) as held:
            _upload(held, weights)
            yield multiply

    def cross_products(self, left: Floats, right: Floats) -> Floats:
        result = np.empty((left.shape[1], right.shape[1]), np.float32)
        factors = [left] if left is right else [left, right]
        with self._held(*result.shape) as total:
            llama().ggml_backend_tensor_memset(total, 0, 0, result.nbytes)
            for first in range(0, len(left), BATCH_TOKENS):
                batches = [each[first : first + BATCH_TOKENS] for each in factors]
                self._compute(partial(_add_cross_products, total), batches)
            _download(total, result)
        _require_right(result, _spread(left.T), _spread(right.T))
        return result

    def _reserve(self, rows: int, columns: int) -> bool:
        """Room for a whole batch in each graph that such a weight needs. Vulkan also limits each tensor."""
        api = llama()
        batch, outputs = (BATCH_TOKENS, columns), (BATCH_TOKENS, rows)
        graphs: list[tuple[Shape, Callable[..., int], list[Shape]]] = [
            ((rows, columns), _weighted, [batch]),
            ((columns, columns), _add_cross_products, [batch, batch]),
            ((rows, columns), _add_cross_products, [outputs, batch]),
        ]
        for held_shape, build, shapes in graphs:
            with self._held(*held_shape) as held, _context() as context:
                last = build(held, context, *(_input(context, *shape) for shape in shapes))
                graph = _graph(context, last)
                nodes = [api.ggml_graph_node(graph, n) for n in range(api.ggml_graph_n_nodes(graph))]
                is_supported = all(api.ggml_backend_supports_op(self._backend, node) for node in nodes)
                if not is_supported or not api.ggml_gallocr_reserve(self._allocator, graph):
                    return False
        return True

    @contextmanager
    def _held(self, rows: int, columns: int) -> Iterator[int]:
        api = llama()
        with self._buffer_lock, _context() as context:
            tensor = _input(context, rows, columns)
            api.ggml_backend_tensor_alloc(
                self._buffer, tensor, api.ggml_backend_buffer_get_base(self._buffer)
            )
            yield tensor

    def _compute(self, build: Callable[..., int], arrays: list[Floats], result: Floats | None = None) -> None:
        """`build` makes the last node from a context and a tensor for each of the arrays."""
        api = llama()
        with self._backend_lock, _context() as context:
            inputs = [_input(context, *each.shape) for each in arrays]
            last = build(context, *inputs)
            graph = _graph(context, last)
            if not api.ggml_gallocr_alloc_graph(self._allocator, graph):
                raise AccessError("The GPU's memory has become too full to calibrate there.", ADVICE)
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


def _input(context: int, rows: int, columns: int) -> int:
    api = llama()
    tensor: int = api.ggml_new_tensor_2d(context, api.GGML_TYPE_F32, columns, rows)
    api.ggml_set_input(tensor)
    return tensor


def _graph(context: int, last: int) -> int:
    api = llama()
    graph: int = api.ggml_new_graph_custom(context, MOST_TENSORS, False)
    api.ggml_build_forward_expand(graph, last)
    return graph


def _upload(tensor: int, values: Floats) -> None:
    values = np.ascontiguousarray(values)
    llama().ggml_backend_tensor_set(tensor, values.ctypes.data, 0, values.nbytes)


def _download(tensor: int, target: Floats) -> None:
    llama().ggml_backend_tensor_get(tensor, target.ctypes.data, 0, target.nbytes)


def _spread(rows: Floats) -> Floats:
    return rows[:: max(1, len(rows) // SAMPLED)]


def _require_right(result: Floats, rows: Floats, columns: Floats) -> None:
    """Given a spread of each factor. Activations that are not finite are reported as the model's fault."""
    found = _spread(_spread(result).T).T
    rows, columns = rows.astype(np.float64), columns.astype(np.float64)
    expected = rows @ columns.T
    # Where the terms of a sum cancel, its error still follows their size.
    size = np.linalg.norm(expected) + np.sqrt(np.sum(np.square(rows) @ np.square(columns).T))
    if np.isfinite(size) and not np.linalg.norm(found - expected) <= MOST_ERROR * size:
        raise AccessError("The GPU's product of two matrices differs from the CPU's.", ADVICE)

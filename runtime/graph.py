"""The nodes of libllama's compute graph, as its eval callback shows them. For use in a child process."""

import ctypes
from collections.abc import Callable, Container
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..formats.tensor_types import TYPE_NAMES
from .ggml import Floats, dequantize
from .library import llama


def node_at(address: int) -> Any:
    """A `ggml_tensor`. Its sizes `ne` and its strides `nb` start with the innermost axis."""
    return llama().ggml_tensor.from_address(address)


def array_at(address: int, dtype: type[np.generic]) -> NDArray[Any]:
    """A tensor with four axes in numpy's order, valid until the graph runs on."""
    api = llama()
    node = node_at(address)
    memory = ctypes.c_char * api.ggml_nbytes(address)
    if api.ggml_backend_buffer_is_host(node.buffer):
        data = memory.from_address(node.data)
    else:
        data = memory()
        api.ggml_backend_tensor_get(address, data, 0, len(data))
    return np.ndarray(node.ne[::-1], dtype, memoryview(data), strides=node.nb[::-1])


def weight_name(node: Any) -> str:
    """The copy that a GPU gets of a weight in main memory is named `CUDA0#name#0`."""
    name: str = node_at(node.src[0]).name.decode(errors="replace")
    return name.split("#")[1] if name.count("#") == 2 else name


def multiplies_one_of(node: Any, names: Container[str]) -> bool:
    api = llama()
    if node.op not in (api.GGML_OP_MUL_MAT, api.GGML_OP_MUL_MAT_ID) or weight_name(node) not in names:
        return False
    inputs = node_at(node.src[1])
    return inputs.type == api.GGML_TYPE_F32 and all(inputs.ne)


def looks_up_embeddings(node: Any) -> bool:
    return node.op == llama().GGML_OP_GET_ROWS and weight_name(node) == "token_embd.weight"


def has_plain_weight(node: Any) -> bool:
    """Whether this multiplication's weight is one whole matrix, or one for each expert."""
    weight = node_at(node.src[0])
    is_one_matrix = weight.ne[2] == weight.ne[3] == 1
    return not weight.view_src and (is_one_matrix or node.op == llama().GGML_OP_MUL_MAT_ID)


class Watcher:
    """`callback` is for a context's `cb_eval`. `on_node` is that callback, without its user data."""

    def __init__(self, on_node: Callable[[int, bool], bool]) -> None:
        self._on_node = on_node
        self._failure: Exception | None = None
        self._previewed: list[int] | None = None
        self.callback = llama().ggml_backend_sched_eval_callback(self._guarded)

    def preview(self, context: Any, run: Callable[[], object], *, aborts: bool = True) -> list[int]:
        """The nodes of the graph that `run` builds. libllama shows them all before it computes the first."""
        api = llama()
        abort = api.ggml_abort_callback(lambda _: aborts)
        nodes: list[int] = []
        self._previewed = nodes
        api.llama_set_abort_callback(context, abort, None)
        run()
        api.llama_set_abort_callback(context, api.ggml_abort_callback(), None)
        self._previewed = None
        memory = api.llama_get_memory(context)
        if memory and aborts:
            api.llama_memory_clear(memory, False)
        return nodes

    def raise_failure(self) -> None:
        if self._failure:
            raise self._failure

    def _guarded(self, address: int, asking: bool, _: object) -> bool:
        if self._previewed is not None:
            self._previewed.append(address)
            return False
        try:
            return not self._failure and self._on_node(address, asking)
        except Exception as error:  # It cannot pass through C, and libllama would stop without a word.
            self._failure = error
            return True


class Product:
    """One multiplication of a weight with its inputs. The weight holds a matrix for each expert or head."""

    def __init__(self, address: int) -> None:
        self._address = address
        self._node = node_at(address)
        self.name = weight_name(self._node)
        self.width, _, self.matrices, _ = node_at(self._node.src[0]).ne
        self.is_routed = self._node.op == llama().GGML_OP_MUL_MAT_ID
        self._inputs = array_at(self._node.src[1], np.float32)

    @property
    def shared_inputs(self) -> Floats | None:
        """A row for each token, if all experts of a token get the same one."""
        if self.is_routed and self._inputs.shape[2] == 1:
            return self._inputs[0, :, 0]
        return None

    def plain_weight(self, matrix: int) -> Floats:
        weight = node_at(self._node.src[0])
        data = (ctypes.c_uint8 * weight.nb[2]).from_address(weight.data + matrix * weight.nb[2])
        return dequantize(TYPE_NAMES[weight.type], np.ctypeslib.as_array(data)).reshape(-1, self.width)

    def used_matrices(self) -> list[int]:
        if self.is_routed:
            return [int(expert) for expert in np.unique(self._routes)]
        return list(range(self.matrices))

    def inputs(self, matrix: int) -> Floats:
        """The rows that this matrix gets."""
        if not self.is_routed:
            return self._of_matrix(self._inputs, matrix).reshape(-1, self.width)
        by_route = np.broadcast_to(self._inputs[0], (*self._routes.shape, self.width))
        rows: Floats = by_route[self._routes == matrix]
        return rows

    def result_rows(self) -> Floats:
        """Where the result of a weight with one matrix belongs."""
        result = array_at(self._address, np.float32)
        return result.reshape(-1, result.shape[-1])

    def set_result(self, matrix: int, rows: Floats) -> None:
        """Later nodes go on from these, which are the results for `inputs(matrix)`."""
        result = array_at(self._address, np.float32)
        if self.is_routed:
            result[0][self._routes == matrix] = rows
        else:
            target = self._of_matrix(result, matrix)
            target[...] = rows.reshape(target.shape)

    @cached_property
    def _routes(self) -> NDArray[np.int32]:
        """For each token, the experts that it goes to."""
        routes: NDArray[np.int32] = array_at(self._node.src[2], np.int32)[0, 0]
        return routes

    def _of_matrix(self, array: Floats, matrix: int) -> Floats:
        share = array.shape[1] // self.matrices
        return array[:, matrix * share : (matrix + 1) * share]

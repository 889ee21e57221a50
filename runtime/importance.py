"""Watching libllama multiply, to keep or sum up the inputs of each weight. For use in a child process."""

import ctypes
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..core.errors import SourceError
from ..formats.imatrix import Activations
from ..formats.tensor_types import TYPE_IDS
from .ggml import Floats, ggml
from .library import llama

Receiver = Callable[[str, int, int, Floats], None]


class _Node(ctypes.Structure):
    """`struct ggml_tensor`, up to its name. Sizes and strides start with the innermost axis."""

    def array(self, dtype: type[np.generic]) -> NDArray[Any]:
        """A view with four axes in numpy's order, valid during the callback."""
        shape, strides = self.sizes[::-1], self.strides[::-1]
        extent = np.dtype(dtype).itemsize + sum((n - 1) * s for n, s in zip(shape, strides, strict=True))
        memory = memoryview((ctypes.c_char * extent).from_address(self.data))
        return np.ndarray(shape, dtype, memory, strides=strides)


_Node._fields_ = (
    ("type", ctypes.c_int),
    ("buffer", ctypes.c_void_p),
    ("sizes", ctypes.c_int64 * 4),
    ("strides", ctypes.c_size_t * 4),
    ("operation", ctypes.c_int),
    ("parameters", ctypes.c_int32 * 16),
    ("flags", ctypes.c_int32),
    ("operands", ctypes.POINTER(_Node) * 10),
    ("viewed", ctypes.c_void_p),
    ("view_offset", ctypes.c_size_t),
    ("data", ctypes.c_void_p),
    ("name", ctypes.c_char * 64),
)


class _Collector:
    """Calls `receive` with a tensor's name, its number of matrices, one of them, and the rows that it got."""

    def __init__(
        self, path: Path, names: Collection[str], chunk_tokens: int, threads: int, receive: Receiver
    ) -> None:
        api = llama()
        self.names, self.receive = {name.encode() for name in names}, receive
        self.failure: Exception | None = None
        model_params = api.llama_model_default_params()
        model_params.n_gpu_layers, model_params.use_extra_bufts = 0, False
        self.model = api.llama_model_load_from_file(bytes(path), model_params) or _give_up("load the model")
        self.vocab = api.llama_model_get_vocab(self.model)
        params = api.llama_context_default_params()
        params.n_ctx = params.n_batch = params.n_ubatch = chunk_tokens
        params.n_threads = params.n_threads_batch = threads
        # This makes every token an output. Otherwise the last layer would see the last token alone.
        params.embeddings = True
        params.cb_eval = self._callback = api.ggml_backend_sched_eval_callback(self._on_node)
        self.context = api.llama_init_from_model(self.model, params) or _give_up("make a context")

    def _on_node(self, address: int, asking: bool, _: object) -> bool:
        try:
            node = _Node.from_address(address)
            if asking:
                return self._is_wanted(node)
            self._add(node)
        except Exception as error:  # It cannot pass through C, and libllama would stop without a word.
            self.failure = error
        return True

    def _is_wanted(self, node: _Node) -> bool:
        return (
            ggml().ggml_op_name(node.operation) in (b"MUL_MAT", b"MUL_MAT_ID")
            and node.operands[0].contents.name in self.names
            and node.operands[1].contents.type == TYPE_IDS["F32"]
            and all(node.operands[1].contents.sizes)
        )

    def _add(self, node: _Node) -> None:
        weight, inputs = node.operands[0].contents, node.operands[1].contents.array(np.float32)
        name, width, matrices = weight.name.decode(), weight.sizes[0], weight.sizes[2]
        if ggml().ggml_op_name(node.operation) == b"MUL_MAT_ID":
            # For each token, the experts that it was routed to. They get an input each, or share one.
            routes = node.operands[2].contents.array(np.int32)[0, 0]
            inputs = np.broadcast_to(inputs[0], (*routes.shape, width))
            for expert in np.unique(routes):
                self.receive(name, matrices, int(expert), inputs[routes == expert])
        else:
            for matrix, rows in enumerate(inputs.swapaxes(0, 1).reshape(matrices, -1, width)):
                self.receive(name, matrices, matrix, rows)


_collector: _Collector
_sums: dict[str, NDArray[np.float64]] = {}
_counts: dict[str, NDArray[np.int64]] = {}


def _add_squares(name: str, matrices: int, matrix: int, rows: Floats) -> None:
    _sums.setdefault(name, np.zeros((matrices, rows.shape[1])))[matrix] += np.square(rows).sum(axis=0)
    _counts.setdefault(name, np.zeros(matrices, np.int64))[matrix] += len(rows)


def start(path: Path, names: Collection[str], text: str, chunk_tokens: int, threads: int) -> list[int]:
    """Load the model to watch the tensors in `names`, and tokenize `text`, parsing special tokens."""
    global _collector
    _collector = _Collector(path, names, chunk_tokens, threads, _add_squares)
    data = text.encode()
    count = abs(llama().llama_tokenize(_collector.vocab, data, len(data), None, 0, True, True))
    ids = (llama().llama_token * count)()
    llama().llama_tokenize(_collector.vocab, data, len(data), ids, count, True, True)
    return list(ids)


def observe(ids: Sequence[int]) -> None:
    """Run one chunk from an empty cache. As in llama-imatrix, BOS replaces its first token."""
    api, context = llama(), _collector.context
    tokens = (api.llama_token * len(ids))(*ids)
    if api.llama_vocab_get_add_bos(_collector.vocab):
        tokens[0] = api.llama_vocab_bos(_collector.vocab)
    memory, batch = api.llama_get_memory(context), api.llama_batch_get_one(tokens, len(ids))
    steps = [api.llama_encode] if not memory or api.llama_model_has_encoder(_collector.model) else []
    if memory:
        api.llama_memory_clear(memory, True)
        steps.append(api.llama_decode)
    if any(step(context, batch) for step in steps):
        _give_up("run the model")
    if _collector.failure:
        raise _collector.failure


def collected() -> dict[str, Activations]:
    return {
        name: Activations(sums.astype(np.float32), _counts[name].astype(np.float32))
        for name, sums in _sums.items()
    }


def inputs_of(
    path: Path, names: Collection[str], ids: Sequence[int], threads: int
) -> dict[tuple[str, int], Floats]:
    """By a tensor's name and the number of its matrix, the rows that it is multiplied with on these ids."""
    global _collector
    inputs: dict[tuple[str, int], Floats] = {}

    def keep(name: str, _: int, matrix: int, rows: Floats) -> None:
        inputs[name, matrix] = rows.copy()

    _collector = _Collector(path, names, len(ids), threads, keep)
    observe(ids)
    return inputs


def _give_up(what: str) -> Any:
    raise SourceError(
        f"llama.cpp could not {what} to compute an importance matrix.",
        "Build once without --calibration, and the gate will name the cause.",
    )

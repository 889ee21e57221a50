"""Watching libllama multiply, to keep or sum up the inputs of each weight. For use in a child process."""

import ctypes
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..core.errors import SourceError
from ..formats.imatrix import Activations
from ..formats.moments import Moments
from .batch import Step, evaluate
from .ggml import Floats
from .library import llama
from .loading import load_model, new_context

Receiver = Callable[[str, int, int, Floats], None]


def _node(address: int) -> Any:
    """A `ggml_tensor`. Its sizes `ne` and its strides `nb` start with the innermost axis."""
    return llama().ggml_tensor.from_address(address)


def _array(address: int, dtype: type[np.generic]) -> NDArray[Any]:
    """A tensor with four axes in numpy's order, valid during the callback."""
    api = llama()
    node = _node(address)
    memory = ctypes.c_char * api.ggml_nbytes(address)
    if api.ggml_backend_buffer_is_host(node.buffer):
        data = memory.from_address(node.data)
    else:
        data = memory()
        api.ggml_backend_tensor_get(address, data, 0, len(data))
    return np.ndarray(node.ne[::-1], dtype, memoryview(data), strides=node.nb[::-1])


def _weight_name(node: Any) -> bytes:
    """The copy that a GPU gets of a weight in main memory is named `CUDA0#name#0`."""
    name: bytes = _node(node.src[0]).name
    return name.split(b"#")[1] if name.count(b"#") == 2 else name


class _Collector:
    """Calls `receive` with a tensor's name, its number of matrices, one of them, and the rows that it got."""

    def __init__(
        self, path: Path, names: Collection[str], chunk_tokens: int, threads: int, receive: Receiver
    ) -> None:
        api = llama()
        self.names = {name.encode() for name in names}
        self.receive = receive
        self.failure: Exception | None = None
        self.model = load_model([path]) or _give_up("load the model")
        self.vocab = api.llama_model_get_vocab(self.model)
        self._callback = api.ggml_backend_sched_eval_callback(self._on_node)
        self.context = new_context(
            self.model,
            threads,
            n_ctx=chunk_tokens,
            n_batch=chunk_tokens,
            n_ubatch=chunk_tokens,
            # This makes every token an output. Otherwise the last layer would see the last token alone.
            embeddings=True,
            cb_eval=self._callback,
        )
        if not self.context:
            _give_up("make a context")

    def _on_node(self, address: int, asking: bool, _: object) -> bool:
        try:
            node = _node(address)
            if asking:
                return self._is_wanted(node)
            self._add(node)
        except Exception as error:  # It cannot pass through C, and libllama would stop without a word.
            self.failure = error
        return True

    def _is_wanted(self, node: Any) -> bool:
        api = llama()
        if (
            node.op not in (api.GGML_OP_MUL_MAT, api.GGML_OP_MUL_MAT_ID)
            or _weight_name(node) not in self.names
        ):
            return False
        inputs = _node(node.src[1])
        return inputs.type == api.GGML_TYPE_F32 and all(inputs.ne)

    def _add(self, node: Any) -> None:
        name = _weight_name(node).decode()
        inputs = _array(node.src[1], np.float32)
        width, _, matrices, _ = _node(node.src[0]).ne
        if node.op == llama().GGML_OP_MUL_MAT_ID:
            # For each token, the experts that it was routed to. They get an input each, or share one.
            routes = _array(node.src[2], np.int32)[0, 0]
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


class _MomentCollector:
    """Sums the squares, and adds to the second moments. Inputs that two tensors share are multiplied once."""

    def __init__(self, moments: Moments) -> None:
        self.moments = moments
        self.owners: dict[str, str] = {}
        self.latest: tuple[str, Floats] | None = None

    def __call__(self, name: str, matrices: int, matrix: int, rows: Floats) -> None:
        _add_squares(name, matrices, matrix, rows)
        if name not in self.owners:
            shared = matrices == 1 and self.latest and np.array_equal(self.latest[1], rows)
            self.owners[name] = self.latest[0] if self.latest and shared else name
            self.latest = (self.owners[name], rows.copy()) if matrices == 1 else None
        if self.owners[name] == name:
            self.moments.add(name, matrix, rows)
        else:
            self.moments.share(name, self.owners[name], matrix)


def start(
    path: Path,
    names: Collection[str],
    text: str,
    chunk_tokens: int,
    threads: int,
    moments: Moments | None = None,
) -> list[int]:
    """Load the model to watch the tensors in `names`, and tokenize `text`, parsing special tokens."""
    global _collector
    _collector = _Collector(
        path, names, chunk_tokens, threads, _MomentCollector(moments) if moments else _add_squares
    )
    data = text.encode()
    count = abs(llama().llama_tokenize(_collector.vocab, data, len(data), None, 0, True, True))
    ids = (llama().llama_token * count)()
    llama().llama_tokenize(_collector.vocab, data, len(data), ids, count, True, True)
    return list(ids)


def observe(ids: Sequence[int]) -> None:
    """Run one chunk from an empty cache. As in llama-imatrix, BOS replaces its first token."""
    api = llama()
    context = _collector.context
    tokens = list(ids)
    if api.llama_vocab_get_add_bos(_collector.vocab):
        tokens[0] = api.llama_vocab_bos(_collector.vocab)
    memory = api.llama_get_memory(context)
    steps: list[Step] = ["encode"] if not memory or api.llama_model_has_encoder(_collector.model) else []
    if memory:
        api.llama_memory_clear(memory, True)
        steps.append("decode")
    if any(evaluate(step, context, tokens, 0, all_outputs=True) for step in steps):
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

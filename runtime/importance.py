"""Watching libllama multiply, to keep or sum up the inputs of each weight. For use in a child process."""

from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..core.errors import SourceError
from ..formats.imatrix import Activations
from .batch import Step, evaluate
from .ggml import Floats
from .graph import Product, Watcher, multiplies_one_of, node_at
from .library import llama
from .loading import load_model, new_context

Ids = NDArray[np.int32]

# libllama needs some 20 bytes for each character that it tokenizes at once.
PIECE_CHARACTERS = 1 << 20


class WatchedContext:
    """A context for one chunk at a time."""

    def __init__(
        self, model: Any, chunk_tokens: int, threads: int, on_node: Callable[[int, bool], bool]
    ) -> None:
        api = llama()
        self.watcher = Watcher(on_node)
        self.context = new_context(
            model,
            threads,
            n_ctx=chunk_tokens,
            n_batch=chunk_tokens,
            n_ubatch=chunk_tokens,
            # The layers after pooling run only with this. With several residual streams libllama would read
            # more embeddings than there are, and abort.
            embeddings=api.llama_model_n_embd_out(model) <= api.llama_model_n_embd(model),
            cb_eval=self.watcher.callback,
        )
        if not self.context:
            give_up("make a context")
        self.memory = api.llama_get_memory(self.context)
        self.steps: list[Step] = []
        if not self.memory or api.llama_model_has_encoder(model):
            self.steps.append("encode")
        if self.memory:
            self.steps.append("decode")

    def run(self, ids: Sequence[int]) -> None:
        for step in self.steps:
            if evaluate(step, self.context, ids, 0, all_outputs=True):
                give_up("run the model")
            self.watcher.raise_failure()


class SquareSums:
    """What an importance matrix holds, as it grows."""

    def __init__(self) -> None:
        self._sums: dict[str, NDArray[np.float64]] = {}
        self._counts: dict[str, NDArray[np.int64]] = {}

    def add(self, name: str, squares: Activations) -> None:
        if name not in self._sums:
            self._sums[name] = np.zeros(squares.sums.shape)
            self._counts[name] = np.zeros(squares.counts.shape, np.int64)
        self._sums[name] += squares.sums
        self._counts[name] += squares.counts.astype(np.int64)

    def of(self, name: str) -> Activations:
        return Activations(self._sums[name].astype(np.float32), self._counts[name].astype(np.float32))

    def entries(self) -> dict[str, Activations]:
        return {name: self.of(name) for name in self._sums}


def squares_of(product: Product) -> Activations:
    sums = np.zeros((product.matrices, product.width), np.float32)
    counts = np.zeros(product.matrices, np.float32)
    for matrix in product.used_matrices():
        rows = product.inputs(matrix)
        sums[matrix] = np.einsum("ij,ij->j", rows, rows)
        counts[matrix] = len(rows)
    return Activations(sums, counts)


_model: Any = None
_watched: WatchedContext
_squares = SquareSums()


def load(path: Path) -> None:
    global _model
    _model = load_model([path]) or give_up("load the model")


def loaded_model() -> Any:
    return _model


def tokenize(text: str) -> Ids:
    """With special tokens parsed. A long text is taken in pieces, which end at a line's end if they can."""
    api = llama()
    vocab = api.llama_model_get_vocab(_model)
    pieces, start = [], 0
    while start < len(text):
        end = start + PIECE_CHARACTERS
        if end < len(text):
            end = text.rfind("\n", start, end) + 1 or end
        data, is_first = text[start:end].encode(), start == 0
        count = abs(api.llama_tokenize(vocab, data, len(data), None, 0, is_first, True))
        ids = (api.llama_token * count)()
        api.llama_tokenize(vocab, data, len(data), ids, count, is_first, True)
        pieces.append(np.frombuffer(ids, np.int32))
        start = end
    return np.concatenate(pieces)


def as_chunk(ids: Sequence[int]) -> list[int]:
    """As in llama-imatrix, BOS replaces the first token."""
    api = llama()
    vocab = api.llama_model_get_vocab(_model)
    if api.llama_vocab_get_add_bos(vocab):
        return [api.llama_vocab_bos(vocab), *ids[1:]]
    return list(ids)


def watch(names: Collection[str], chunk_tokens: int, threads: int) -> None:
    """From now on, `observe` adds to the squares of these tensors' inputs."""
    _watch(names, chunk_tokens, threads, lambda product: _squares.add(product.name, squares_of(product)))


def observe(ids: Sequence[int]) -> None:
    """Run one chunk from an empty cache."""
    if _watched.memory:
        llama().llama_memory_clear(_watched.memory, True)
    _watched.run(as_chunk(ids))


def collected() -> dict[str, Activations]:
    return _squares.entries()


def inputs_of(
    path: Path, names: Collection[str], ids: Sequence[int], threads: int
) -> dict[tuple[str, int], Floats]:
    """By a tensor's name and the number of its matrix, the rows that it is multiplied with on these ids."""
    inputs: dict[tuple[str, int], Floats] = {}

    def keep(product: Product) -> None:
        for matrix in product.used_matrices():
            inputs[product.name, matrix] = product.inputs(matrix).copy()

    load(path)
    _watch(names, len(ids), threads, keep)
    observe(ids)
    return inputs


def _watch(names: Collection[str], tokens: int, threads: int, receive: Callable[[Product], None]) -> None:
    global _watched
    wanted = set(names)

    def on_node(address: int, asking: bool) -> bool:
        if asking:
            return multiplies_one_of(node_at(address), wanted)
        receive(Product(address))
        return True

    _watched = WatchedContext(_model, tokens, threads, on_node)


def give_up(what: str) -> Any:
    raise SourceError(
        f"llama.cpp could not {what} to calibrate it.",
        "Build Q8_0 alone, and the gate will name the cause.",
    )

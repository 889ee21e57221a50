"""Giving back the memory of a context that goes through the model only once. For use in a child process."""

import ctypes
import mmap
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from .graph import node_at
from .library import llama

# libllama gives this start to the names of each layer's keys, values and recurrent states.
CACHE_PREFIX = b"cache_"


class Caches:
    """The caches of a graph with these `nodes`. Each takes memory only from its first use to its last."""

    def __init__(self, nodes: Sequence[int] = (), *, are_read_again: bool = False) -> None:
        last_places = {}
        for place, address in enumerate(nodes):
            for tensor in map(node_at, filter(None, (address, *node_at(address).src))):
                if tensor.view_src and node_at(tensor.view_src).name.startswith(CACHE_PREFIX):
                    last_places[tensor.view_src] = place
        self._by_last_place = defaultdict(list)
        for cache, place in last_places.items():
            span = node_at(cache).data, llama().ggml_nbytes(cache)
            # libllama has filled it with zeros, which an untouched page holds too.
            if not np.ctypeslib.as_array((ctypes.c_uint8 * span[1]).from_address(span[0])).max():
                _release(*span)
            if not are_read_again:
                self._by_last_place[place].append(span)
        self._place = 0
        self._finished: list[tuple[int, int]] = []

    def pass_node(self) -> None:
        """For each node, as libllama asks about it."""
        self._finished += self._by_last_place.pop(self._place, ())
        self._place += 1

    def release_finished(self) -> None:
        """Once all nodes that were passed have been computed."""
        while self._finished:
            _release(*self._finished.pop())


def release_logits(model: Any, context: Any, rows: int) -> None:
    """libllama clears this buffer long before it writes to it."""
    api = llama()
    logits = ctypes.cast(api.llama_get_logits(context), ctypes.c_void_p).value
    if logits:
        _release(logits, 4 * rows * api.llama_vocab_n_tokens(api.llama_model_get_vocab(model)))


def _release(address: int, size: int) -> None:
    """Give the whole pages in this range back to the system. They may then read as zeros."""
    first = -(-address // mmap.PAGESIZE) * mmap.PAGESIZE
    length = (address + size - first) // mmap.PAGESIZE * mmap.PAGESIZE
    if length > 0:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(first), ctypes.c_size_t(length), mmap.MADV_DONTNEED)

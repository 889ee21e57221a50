"""One chunk on its way through the model, which waits at each wanted weight. For use in a child process.

Each chunk has a context and a thread of its own, and its eval callback blocks until it is told to go on. So
many chunks can wait at the same weight, with all of its inputs in memory, and nothing is computed twice.
"""

import ctypes
import mmap
import threading
from collections.abc import Container, Sequence
from queue import SimpleQueue
from typing import Any

import numpy as np

from .batch import evaluate
from .ggml import Floats
from .graph import Product, array_at, node_at
from .importance import WatchedContext, give_up
from .library import llama
from .survey import Stop, Survey

# A view of a cache comes before the nodes that read it, which may lie beyond the next layer's first weight.
LAYERS_OF_GRACE = 2


class SteppedChunk:
    """The caller must write the result at each stop that has a plain weight, since numpy's BLAS multiplies up
    to twice as fast as ggml. Unless the chunk `multiplies`, the caller must do so at all stops.
    """

    def __init__(
        self, model: Any, ids: Sequence[int], names: Container[str], threads: int, *, multiplies: bool = True
    ) -> None:
        self._ids = ids
        self._multiplies = multiplies
        self._watched = WatchedContext(model, len(ids), threads, self._on_node)
        self._nodes: list[int] = []
        self._stop: Stop | None = None
        self._operation = 0
        self._resume = threading.Semaphore(0)
        self._arrivals: SimpleQueue[Product | Exception] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, daemon=True)

        survey = self._survey(names)
        self.stops = survey.stops
        self._later_stops = iter(self.stops)
        self._caches = list(survey.caches.values())
        # libllama has filled these with zeros, which an untouched page holds too.
        for cache in self._caches:
            content = (ctypes.c_uint8 * cache.size).from_address(cache.address)
            if not np.ctypeslib.as_array(content).max():
                _release(cache.address, cache.size)
        api = llama()
        logits = ctypes.cast(api.llama_get_logits(self._watched.context), ctypes.c_void_p).value
        if logits:
            _release(logits, 4 * len(ids) * api.llama_vocab_n_tokens(api.llama_model_get_vocab(model)))

    def advance(self) -> Product:
        """Run to the next stop. The last one's result, which is mostly the logits, is never computed."""
        is_started = self._stop is not None
        self._stop = next(self._later_stops)
        if is_started:
            self._resume.release()
        else:
            self._thread.start()
        arrival = self._arrivals.get()
        if isinstance(arrival, Exception):
            raise arrival
        for cache in list(self._caches):
            if cache.last_layer + LAYERS_OF_GRACE <= self._stop.layer:
                _release(cache.address, cache.size)
                self._caches.remove(cache)
        return arrival

    def residual(self) -> Floats | None:
        """What the present product will be added to, in the units of that product."""
        if not self._stop or not self._stop.residual:
            return None
        stream = array_at(self._nodes[self._stop.residual.place], np.float32)
        rows: Floats = stream.swapaxes(0, 1).reshape(-1, stream.shape[-1])
        return rows / np.float32(self._stop.residual.scale)

    def _survey(self, names: Container[str]) -> Survey:
        """libllama shows the callback every node before it computes the first, and is then told to abort."""
        api, context = llama(), self._watched.context
        survey = Survey(names)
        abort = api.ggml_abort_callback(lambda _: True)
        for step in self._watched.steps:
            # A decoder's graph cannot be built without the encoder's result.
            if step == self._watched.steps[-1]:
                api.llama_set_abort_callback(context, abort, None)
            evaluate(step, context, self._ids, 0, all_outputs=True)
            if not self._nodes:
                give_up("run the model")
            survey.add_graph(self._nodes)
            self._nodes.clear()
        api.llama_set_abort_callback(context, api.ggml_abort_callback(), None)
        if self._watched.memory:
            api.llama_memory_clear(self._watched.memory, False)
        return survey

    def _run(self) -> None:
        try:
            self._watched.run(self._ids)
            give_up("run the same graph twice")
        except Exception as error:
            self._arrivals.put(error)

    def _on_node(self, address: int, asking: bool) -> bool:
        if asking:
            self._nodes.append(address)
            stop = self._stop
            if not stop or stop.place != len(self._nodes) - 1:
                return False
            self._operation = node_at(address).op
            if not self._multiplies or stop.has_plain_weight or stop is self.stops[-1]:
                node_at(address).op = llama().GGML_OP_NONE
            return True
        node_at(address).op = self._operation
        product = Product(address)
        if not self._stop or product.name != self._stop.name:
            give_up("run the same graph twice")
        self._arrivals.put(product)
        self._resume.acquire()
        return True


def _release(address: int, size: int) -> None:
    """Give the whole pages in this range back to the system. They may then read as zeros."""
    first = -(-address // mmap.PAGESIZE) * mmap.PAGESIZE
    length = (address + size - first) // mmap.PAGESIZE * mmap.PAGESIZE
    if length > 0:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(first), ctypes.c_size_t(length), mmap.MADV_DONTNEED)

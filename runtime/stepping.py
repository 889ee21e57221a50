"""One chunk on its way through the model, which waits at each wanted weight. For use in a child process.

Each chunk has a context and a thread of its own, and its eval callback blocks until it is told to go on. So
many chunks can wait at the same weight, with all of its inputs in memory, and nothing is computed twice.
"""

import threading
from collections.abc import Container, Sequence
from functools import partial
from queue import SimpleQueue
from typing import Any

import numpy as np

from . import ggml
from .batch import evaluate
from .caches import Caches, release_logits
from .ggml import Floats
from .graph import Product, array_at, looks_up_embeddings, node_at
from .importance import WatchedContext, give_up
from .library import llama
from .survey import Stop, Survey


class SteppedChunk:
    """The caller, who multiplies faster than ggml's CPU backend, must write the result at each stop that has
    a plain weight. Unless the chunk `multiplies`, the caller must do so at all stops.

    With an `embeddings_type`, the rows that it looks up are those that ggml's rounding to that type gives.
    """

    def __init__(
        self,
        model: Any,
        ids: Sequence[int],
        names: Container[str],
        threads: int,
        *,
        multiplies: bool = True,
        embeddings_type: str | None = None,
    ) -> None:
        self._embeddings_type = embeddings_type
        self._ids = ids
        self._multiplies = multiplies
        self._watched = WatchedContext(model, len(ids), threads, self._on_node)
        self._nodes: list[int] = []
        self._stop: Stop | None = None
        self._operation = 0
        self._resume = threading.Semaphore(0)
        self._arrivals: SimpleQueue[Product | Exception] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, daemon=True)

        survey = Survey(names)
        nodes = []
        for step in self._watched.steps:
            run = partial(evaluate, step, self._watched.context, ids, 0, all_outputs=True)
            # A decoder's graph cannot be built without the encoder's result.
            is_last = step == self._watched.steps[-1]
            nodes = self._watched.watcher.preview(self._watched.context, run, aborts=is_last)
            survey.add_graph(nodes or give_up("run the model"))
        self.stops = survey.stops
        self._later_stops = iter(self.stops)
        self._caches = Caches(nodes, are_read_again=len(self._watched.steps) > 1)
        release_logits(model, self._watched.context, len(ids))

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
        return arrival

    def rows_at(self, place: int) -> Floats:
        """The result of an earlier node that a later one will still read."""
        return _rows_of(self._nodes[place])

    def _run(self) -> None:
        try:
            self._watched.run(self._ids)
            give_up("run the same graph twice")
        except Exception as error:
            self._arrivals.put(error)

    def _on_node(self, address: int, asking: bool) -> bool:
        if asking:
            self._nodes.append(address)
            self._caches.pass_node()
            stop = self._stop
            if not stop or stop.place != len(self._nodes) - 1:
                return bool(self._embeddings_type) and looks_up_embeddings(node_at(address))
            self._operation = node_at(address).op
            if not self._multiplies or stop.has_plain_weight or stop is self.stops[-1]:
                node_at(address).op = llama().GGML_OP_NONE
            return True
        if self._embeddings_type and looks_up_embeddings(node_at(address)):
            rows = _rows_of(address)
            ggml.dequantize(self._embeddings_type, ggml.quantize(self._embeddings_type, rows), rows.ravel())
            return True
        node_at(address).op = self._operation
        self._caches.release_finished()
        product = Product(address)
        if not self._stop or product.name != self._stop.name:
            give_up("run the same graph twice")
        self._arrivals.put(product)
        self._resume.acquire()
        return True


def _rows_of(address: int) -> Floats:
    values = array_at(address, np.float32)
    return values.reshape(-1, values.shape[-1])

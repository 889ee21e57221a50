"""Giving libllama each weight just before it is used. For use in a child process.

The file that libllama loads has a header and no data. Its eval callback shows each node before it is
computed, and the node's weight is then pointed at memory that the parent process has filled.
"""

import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..core.parent import ask_parent
from ..core.turns import shared
from ..formats.header_reader import read_header
from ..formats.mapped import MappedTensor
from . import ggml
from .ggml import Floats, type_id
from .graph import Product, array_at, node_at
from .library import llama, watching_log
from .loading import load_model

Shapes = Mapping[str, tuple[int, ...]]

# libllama logs this once it has checked the file's size, and before it maps the file.
BEFORE_MAPPING = "loading model tensors"


def load_hollow_model(path: Path, **settings: object) -> Any:
    """libllama would fault in every page of the file, so the file ends after its header at that moment."""
    size = path.stat().st_size
    header_size = read_header(path).data_start

    def on_log(text: str) -> None:
        if BEFORE_MAPPING in text:
            os.truncate(path, header_size)

    try:
        with watching_log(on_log):
            return load_model([path], **settings)
    finally:
        os.truncate(path, size)


class Supply:
    """For one input, in its own thread. `used` has each weight that ran, with the experts that did."""

    def __init__(self, shapes: Shapes, used: dict[str, set[int]]) -> None:
        self._shapes, self._used = shapes, used
        self._lent: list[tuple[Any, int, Floats]] = []
        self._taken_over: tuple[str, int] | None = None

    def before(self, address: int) -> bool:
        """Whether this node has a weight. If so, `after` must follow once it is computed."""
        api, node = llama(), node_at(address)
        if node.view_src and self._name(node.view_src):
            return False  # A view of a weight computes nothing.
        if api.has("ggml_build_forward_select") and not node.flags & api.GGML_TENSOR_FLAG_COMPUTE:
            return False  # Nor does a branch for another kind of input, whose ids are not even set.
        has_weight = False
        for source in filter(None, node.src):
            tensor = node_at(source)
            name = self._name(tensor.view_src or source)
            if not name:
                continue
            has_weight = True
            self._used.setdefault(name, set())
            is_picked_from = source == node.src[0] and not tensor.view_src
            is_lookup = node.op == api.GGML_OP_GET_ROWS and len(self._shapes[name]) == 2
            if is_picked_from and (is_lookup or node.op == api.GGML_OP_MUL_MAT_ID):
                # A stack of experts or a table of embeddings may be larger than the memory.
                self._taken_over, node.op = (name, node.op), api.GGML_OP_NONE
                continue
            values = shared(name, partial(self._read, name))
            self._lent.append((tensor, tensor.data, values))
        for tensor, _, values in self._lent:  # Only now, since other inputs have run meanwhile.
            tensor.data = values.ctypes.data + (tensor.view_offs if tensor.view_src else 0)
        return has_weight

    def after(self, address: int) -> None:
        for tensor, own_data, _ in self._lent:
            tensor.data = own_data
        self._lent.clear()
        if not self._taken_over:
            return
        node = node_at(address)
        (name, node.op), self._taken_over = self._taken_over, None
        if node.op == llama().GGML_OP_GET_ROWS:
            self._look_up(name, address)
        else:
            self._multiply_by_experts(name, Product(address))

    def _name(self, address: int) -> str | None:
        name: str = node_at(address).name.decode(errors="replace")
        return name if name in self._shapes else None

    def _look_up(self, name: str, address: int) -> None:
        ids = array_at(node_at(address).src[1], np.int32).reshape(-1)
        tokens, places = np.unique(ids, return_inverse=True)
        rows = [ggml.widen(ask_parent(name, token, token + 1)) for token in tokens.tolist()]
        if rows:
            result = array_at(address, np.int32 if node_at(address).type == type_id("I32") else np.float32)
            result[...] = np.concatenate(rows)[places].reshape(result.shape)

    def _multiply_by_experts(self, name: str, product: Product) -> None:
        shared(name, lambda: None)  # All inputs meet here, and then take the experts in order.
        for expert in product.used_matrices():
            self._used[name].add(expert)
            weights = shared(name, partial(self._read, name, expert), expert)
            product.set_result(expert, product.inputs(expert) @ weights.T)

    def _read(self, name: str, expert: int | None = None) -> Floats:
        shape = self._shapes[name] if expert is None else self._shapes[name][-2:]
        tensor = MappedTensor(name, shape, "", ask_parent)
        first_row = (expert or 0) * tensor.rows
        values = np.empty((tensor.rows, shape[-1]), np.float32)
        for start, stop in tensor.chunks():
            values[start:stop] = ggml.widen(ask_parent(name, first_row + start, first_row + stop))
        return values

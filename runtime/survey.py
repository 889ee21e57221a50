"""What a graph will do, read from its nodes before it runs. For use in a child process."""

import struct
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass

from .graph import has_plain_weight, multiplies_one_of, node_at, weight_name
from .library import llama


@dataclass(frozen=True)
class Residual:
    """The node that a product is added to, after it has been multiplied by `scale`."""

    place: int
    scale: float


@dataclass(frozen=True)
class Stop:
    """A multiplication with a wanted weight. A place is the number of a node, in the order in which they run.

    `siblings` are the wanted weights that have this very input. `shape` is that of one of its matrices.
    """

    place: int
    name: str
    shape: tuple[int, int]
    siblings: tuple[str, ...]
    residual: Residual | None
    has_plain_weight: bool


class Survey:
    """Of one graph, or of an encoder's and then a decoder's."""

    def __init__(self, names: Container[str]) -> None:
        self.stops: list[Stop] = []
        self._names = names
        self._node_count = 0

    def add_graph(self, addresses: Sequence[int]) -> None:
        places = {address: self._node_count + n for n, address in enumerate(addresses)}
        self._node_count += len(addresses)
        consumers = defaultdict(list)
        for address in addresses:
            for source in filter(None, node_at(address).src):
                consumers[source].append(address)

        for address in addresses:
            node = node_at(address)
            if not multiplies_one_of(node, self._names):
                continue
            name = weight_name(node)
            siblings = self._siblings(address, consumers[node.src[1]])
            residual = _residual(address, consumers, places) if len(siblings) == 1 else None
            columns, rows, _, _ = node_at(node.src[0]).ne
            self.stops.append(
                Stop(places[address], name, (rows, columns), siblings, residual, has_plain_weight(node))
            )

    def _siblings(self, address: int, consumers: Sequence[int]) -> tuple[str, ...]:
        own = node_at(address)
        names = []
        for other in map(node_at, consumers):
            if not multiplies_one_of(other, self._names):
                continue
            # The third source holds the routes to the experts, if there are any.
            has_same_rows = other.src[1] == own.src[1] and other.src[2] == own.src[2]
            if has_same_rows and node_at(other.src[0]).ne[2] == node_at(own.src[0]).ne[2]:
                names.append(weight_name(other))
        return tuple(dict.fromkeys(names))


def _residual(
    product: int, consumers: Mapping[int, Sequence[int]], places: Mapping[int, int]
) -> Residual | None:
    """Follow the product through its bias and any factor. If a norm follows it, it has no residual."""
    api = llama()
    current, scale = product, 1.0
    while len(consumers.get(current, ())) == 1:
        [address] = consumers[current]
        node = node_at(address)
        if node.op == api.GGML_OP_SCALE:
            scale *= struct.unpack_from("f", node.op_params)[0]
        elif node.op == api.GGML_OP_ADD:
            other = node.src[1] if node.src[0] == current else node.src[0]
            # The last layer picks out the tokens that are outputs, which here are all.
            if node_at(other).op == api.GGML_OP_GET_ROWS and node_at(other).src[0] in places:
                other = node_at(other).src[0]
            if other in places:  # A bias is a weight, and no node.
                is_ready = places[other] < places[product]
                is_alike = node_at(other).ne[:] == node_at(product).ne[:]
                if is_ready and is_alike and scale and node_at(other).type == api.GGML_TYPE_F32:
                    return Residual(places[other], scale)
                return None
        elif node.op != api.GGML_OP_GET_ROWS:
            return None
        current = address
    return None

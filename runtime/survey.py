"""What a graph will do, read from its nodes before it runs. For use in a child process."""

from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass

from .graph import has_plain_weight, multiplies_one_of, node_at, weight_name
from .residual import Residual, find_residual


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
            is_plain = has_plain_weight(node)
            residual = find_residual(address, consumers, places) if is_plain and len(siblings) == 1 else None
            columns, rows, _, _ = node_at(node.src[0]).ne
            self.stops.append(Stop(places[address], name, (rows, columns), siblings, residual, is_plain))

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

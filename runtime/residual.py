"""How a product reaches the residual stream, and how it could set that right. For use in a child process."""

import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from .ggml import Floats
from .graph import array_at, node_at
from .library import llama

# A channel that a norm all but shuts off would need a huge change. So one whose gain is this share of the
# median makes up for half of its error, and those below it for less.
HALF_USED_GAIN = 0.5
TINY = np.float32(1e-30)

# By a node's address, the addresses of those that read it.
Consumers = Mapping[int, Sequence[int]]


@dataclass(frozen=True)
class Norm:
    """An RMS norm between a product and the stream, as Gemma and OLMo 2 have."""

    # The address of its weight.
    gains: int
    epsilon: float

    def sizes(self, results: Floats) -> Floats:
        """What each row is divided by."""
        sizes: Floats = np.sqrt(np.vecdot(results, results) / results.shape[1] + np.float32(self.epsilon))
        return np.maximum(sizes, TINY)[:, None]

    def inverse_gains(self) -> Floats:
        gains = array_at(self.gains, np.float32).ravel()
        inverses: Floats = gains / (gains**2 + (HALF_USED_GAIN * np.median(abs(gains))) ** 2 + TINY)
        return inverses


@dataclass(frozen=True)
class Residual:
    """The place of the node that a product is added to, after any `norm` and then times `scale`."""

    place: int
    scale: float
    norm: Norm | None

    def shortfall(self, exact: Floats, rounded: Floats, stream_difference: Floats) -> Floats:
        """What the `rounded` results lack, for their sum with their stream to be that of the `exact` ones."""
        to_add = stream_difference / np.float32(self.scale)
        if not self.norm:
            return exact + to_add - rounded
        normed: Floats = exact / self.norm.sizes(exact) + to_add * self.norm.inverse_gains()
        return normed * self.norm.sizes(rounded) - rounded


def find_residual(product: int, consumers: Consumers, places: Mapping[int, int]) -> Residual | None:
    """Follow the product through any norm, bias and factor. `places` has those of all nodes."""
    api = llama()
    steps = list(_only_uses(product, consumers))
    norm = _leading_norm([address for _, address in steps], places)
    scale = 1.0
    for source, address in steps[2:] if norm else steps:
        node = node_at(address)
        if node.op == api.GGML_OP_SCALE:
            scale *= _first_parameter(address)
            continue
        if node.op != api.GGML_OP_ADD:
            return None
        other = node.src[1] if node.src[0] == source else node.src[0]
        if _picks_outputs(other) and node_at(other).src[0] in places:
            other = node_at(other).src[0]
        if other in places:  # A bias is a weight, and no node.
            is_ready = places[other] < places[product]
            is_alike = node_at(other).ne[:] == node_at(product).ne[:]
            if is_ready and is_alike and scale and node_at(other).type == api.GGML_TYPE_F32:
                return Residual(places[other], scale, norm)
            return None
    return None


def _only_uses(source: int, consumers: Consumers) -> Iterator[tuple[int, int]]:
    """Each result and the node that reads it, for as long as there is only one."""
    while len(consumers.get(source, ())) == 1:
        [address] = consumers[source]
        if not _picks_outputs(address):
            yield source, address
        source = address


def _picks_outputs(address: int) -> bool:
    """The last layer picks out the tokens that are outputs, which here are all."""
    return bool(node_at(address).op == llama().GGML_OP_GET_ROWS)


def _leading_norm(steps: Sequence[int], places: Mapping[int, int]) -> Norm | None:
    api = llama()
    if [node_at(address).op for address in steps[:2]] != [api.GGML_OP_RMS_NORM, api.GGML_OP_MUL]:
        return None
    gains = node_at(steps[1]).src[1]
    is_one_row = node_at(gains).ne[:] == [node_at(steps[0]).ne[0], 1, 1, 1]
    if gains in places or not is_one_row or node_at(gains).type != api.GGML_TYPE_F32:
        return None
    return Norm(gains, _first_parameter(steps[0]))


def _first_parameter(address: int) -> float:
    return float(struct.unpack_from("f", node_at(address).op_params)[0])

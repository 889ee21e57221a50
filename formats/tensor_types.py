"""ggml's tensor types, by upper-case name."""

from gguf.constants import GGML_QUANT_SIZES

# Name: (id, weights in a block, bytes in a block). The pinned runtime is newer than PyPI's gguf.
_TYPES = {kind.name.upper(): (int(kind), *sizes) for kind, sizes in GGML_QUANT_SIZES.items()} | {
    "Q1_0": (41, 128, 18),
    "Q2_0": (42, 64, 18),
    "F8_E4M3": (43, 1, 1),
}
TYPE_IDS = {name: entry[0] for name, entry in _TYPES.items()}
TYPE_NAMES = {number: name for name, number in TYPE_IDS.items()}


def block_weights(tensor_type: str) -> int:
    return _TYPES[tensor_type][1]


def byte_count(tensor_type: str, weights: int) -> int:
    """The size of so many weights, which fill whole blocks."""
    _, block, size = _TYPES[tensor_type]
    return weights // block * size

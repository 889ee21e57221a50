"""compressed-tensors' int4: eight values in a word, the first in the lowest bits, each raised by 8."""

from typing import Any

import numpy as np

from ..lazy import Array, Lazy
from ..packing import Packing, Scheme
from ..scales import SCALE_TYPES, Blocks, nibbles, scaled, scaled_in_torch
from ..stored import StoredTensors

PER_WORD = 8
BIAS = 8


def declared_by(scheme: Scheme) -> bool:
    return scheme.number == ("int", 4) and scheme.layout == "pack-quantized"


def decode(tensors: StoredTensors, name: str) -> Lazy:
    tensors.unused.pop(f"{name}_shape", None)
    words = tensors.raw(f"{name}_packed", ("I32",))

    def read(start: int, stop: int) -> Array:
        return nibbles(words.read(start, stop).view(np.uint8)).astype(np.float32) - np.float32(BIAS)

    values = Lazy((*words.shape[:-1], words.shape[-1] * PER_WORD), words.derivation, read)
    return scaled(values, tensors.raw(f"{name}_scale", SCALE_TYPES), tensors.blocks)


def decode_in_torch(state: dict[str, Any], name: str, blocks: Blocks) -> Any:
    import torch

    words = state.pop(f"{name}_packed")
    values = ((words[..., None] >> torch.arange(0, 32, 4, dtype=torch.int32)) & 15).flatten(-2) - BIAS
    return scaled_in_torch(values.float(), state.pop(f"{name}_scale"), blocks)


PACKING = Packing("int4", "compressed-tensors int4", "_packed", (), declared_by, decode, decode_in_torch)

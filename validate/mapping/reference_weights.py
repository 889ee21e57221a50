"""The source's tensors for transformers, read by safetensors or torch and decoded in torch.

transformers' own loaders for quantized checkpoints round to 16 bits, or need a GPU or further packages.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...convert.checkpoint.containers import container_of
from ...convert.checkpoint.packing import known_packings
from ...convert.checkpoint.scales import Blocks
from ...convert.checkpoint.stored import DTYPES
from ...convert.checkpoint.weights import NOT_TEXT, TRAINING_WRAPPERS, plain_name

# The text model of a multimodal checkpoint is loaded as a model of its own.
TEXT_MODEL = re.compile(r"^(module\.)?(model\.(?=language_model\.))?(language_model\.)?")


def load_state(paths: Sequence[Path], packing: str | None, blocks: Blocks) -> dict[str, Any]:
    """Every tensor of the text model in float32, under the source's own name."""
    state = {}
    for path in paths:
        shard = container_of(path.name).load_in_torch(path)
        while shard:
            name, tensor = shard.popitem()
            if NOT_TEXT.fullmatch(plain_name(name)):
                continue
            if tensor.is_floating_point() and tensor.element_size() > 1:
                tensor = tensor.float()
            state[TEXT_MODEL.sub("", TRAINING_WRAPPERS.sub("", name))] = tensor
    for declared in (known for known in known_packings() if known.name == packing):
        packed = [
            name for name in state if name.endswith(declared.suffix) and declared.holds(_dtype(state[name]))
        ]
        for name in packed:
            weight = name.removesuffix(declared.suffix)
            state[weight] = declared.decode_in_torch(state, weight, blocks)
    return state


def _dtype(tensor: Any) -> str:
    """By safetensors' name."""
    return next((name for name, dtype in DTYPES.items() if f"torch.{dtype.name}" == str(tensor.dtype)), "")

"""The source's tensors for transformers, read by safetensors or torch and decoded in torch.

transformers' own loaders for quantized checkpoints round to 16 bits, or need a GPU or further packages.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...convert.checkpoint.containers import container_of
from ...convert.checkpoint.packing import Packing
from ...convert.checkpoint.stored import DTYPES
from ...convert.checkpoint.weights import NOT_TEXT, TRAINING_WRAPPERS, plain_name

# The text model of a multimodal checkpoint is loaded as a model of its own.
TEXT_MODEL = re.compile(
    r"^(module\.)?(model\.(?=language_model\.))?(language_model\.)?|(?<=^model\.)text_model\."
)


def load_state(
    paths: Sequence[Path], packing: Packing | None, *, as_text_model: bool = True
) -> dict[str, Any]:
    """Every tensor of the text model in float32, under the source's own name."""
    state = {}
    for path in paths:
        shard = container_of(path.name).load_in_torch(path)
        while shard:
            name, tensor = shard.popitem()
            if NOT_TEXT.fullmatch(plain_name(name)):
                continue
            holds_bytes = tensor.shape[1:] == (1,) and packing and packing.scheme.method == "bitsandbytes"
            if tensor.is_floating_point() and tensor.element_size() > 1 and not holds_bytes:
                tensor = tensor.float()
            name = TRAINING_WRAPPERS.sub("", name)
            state[TEXT_MODEL.sub("", name) if as_text_model else name] = tensor
    if packing:
        for name in [
            name for name in state if name.endswith(packing.suffix) and packing.holds(_dtype(state[name]))
        ]:
            weight = name.removesuffix(packing.suffix) + packing.replaces
            state[weight] = packing.decode_in_torch(state, weight, packing.scheme)
    return state


def _dtype(tensor: Any) -> str:
    """By safetensors' name."""
    return next((name for name, dtype in DTYPES.items() if f"torch.{dtype.name}" == str(tensor.dtype)), "")

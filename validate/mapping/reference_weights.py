"""The source's tensors for transformers, read by safetensors or torch and decoded in torch.

transformers' own loaders for quantized checkpoints round to 16 bits, or need a GPU or further packages.
None of this shares code with the conversion's decoders.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...convert.checkpoint.weights import NOT_TEXT, TRAINING_WRAPPERS, plain_name

# The text model of a multimodal checkpoint is loaded as a model of its own.
TEXT_MODEL = re.compile(r"^(module\.)?(model\.(?=language_model\.))?(language_model\.)?")


def load_state(paths: Sequence[Path], blocks: Sequence[tuple[int, int]]) -> dict[str, Any]:
    """Every tensor of the text model in float32, under the source's own name."""
    import torch
    from safetensors.torch import load_file

    state = {}
    for path in paths:
        shard = torch.load(path, "cpu", weights_only=True) if path.suffix == ".bin" else load_file(path)
        while shard:
            name, tensor = shard.popitem()
            if not NOT_TEXT.fullmatch(plain_name(name)):
                wide = tensor.is_floating_point() and tensor.element_size() > 1
                state[TEXT_MODEL.sub("", TRAINING_WRAPPERS.sub("", name))] = (
                    tensor.float() if wide else tensor
                )
    for name in list(state):
        _decode(state, name, blocks)
    return state


def _decode(state: dict[str, Any], name: str, blocks: Sequence[tuple[int, int]]) -> None:
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    stem, _, suffix = name.rpartition("_")
    if suffix == "blocks" and f"{stem}_scales" in state:
        packed = state.pop(name), state.pop(f"{stem}_scales")
        state[stem] = convert_moe_packed_tensors(*packed, dtype=torch.float32)
    elif suffix == "packed":
        words = state.pop(name)
        values = ((words[..., None] >> torch.arange(0, 32, 4, dtype=torch.int32)) & 15).flatten(-2) - 8
        state[stem] = _scaled(values.float(), state.pop(f"{stem}_scale"), blocks)
    elif name in state and state[name].dtype in (torch.float8_e4m3fn, torch.float8_e5m2):
        scales = state.pop(f"{name}_scale_inv" if f"{name}_scale_inv" in state else f"{name}_scale")
        state[name] = _scaled(state[name].float(), scales, blocks)


def _scaled(values: Any, scales: Any, blocks: Sequence[tuple[int, int]]) -> Any:
    *outer, height, width = values.shape
    scales = scales.float()
    for rows, columns in blocks:
        if tuple(scales.shape) == (*outer, -(-height // rows), -(-width // columns)):
            scales = scales.repeat_interleave(min(rows, height), -2).repeat_interleave(
                min(columns, width), -1
            )
            return values.mul_(scales[..., :height, :width])
    return values.mul_(scales.reshape(*outer, -1, 1))

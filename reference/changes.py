"""Changes to a run in transformers: skipped positions, and the noise of rounding. This imports torch."""

import math
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, eager_mask

from ..formats.proof import Input
from .unread import Origin, Unread

BLOCK_WEIGHTS = 32
# The largest of 32 normally distributed weights, in standard deviations.
USUAL_LARGEST = 2.35
# ggml rounds a quantized matrix's inputs to 8 bits, in blocks of up to 256.
INPUT_BLOCK, INPUT_ERROR = 256, 2.9e-5

# Each input runs in a thread of its own.
_running = threading.local()


@contextmanager
def masks_by_position() -> Iterator[None]:
    """Inside the block, transformers' own masks get an input's positions in place of its indices."""
    ALL_MASK_ATTENTION_FUNCTIONS["eager"] = _mask
    try:
        yield
    finally:
        del ALL_MASK_ATTENTION_FUNCTIONS["eager"]


def position_options(given: Input) -> dict[str, Any]:
    """The arguments for a run at this input's positions, in this thread."""
    _running.input = given
    if not given.positions and not given.image_positions:
        return {}
    positions = torch.tensor(given.positions or given.image_positions).unsqueeze(-2)
    # Without a padding mask, transformers takes each gap for the start of another text.
    return {"position_ids": positions, "attention_mask": torch.ones(1, len(given.ids), dtype=torch.long)}


def _mask(*arguments: Any, mask_function: Any, **options: Any) -> Any:
    given = getattr(_running, "input", None)
    if not given or not given.positions:
        return eager_mask(*arguments, mask_function=mask_function, **options)
    at, stretch = torch.tensor(given.positions), torch.tensor(given.stretches)
    follows = torch.diff(stretch, prepend=stretch[:1]) == 0

    def sees(batch: Any, head: Any, query: Any, key: Any) -> Any:
        is_there = follows[query] & ((stretch[key] == 0) | (stretch[key] == stretch[query])) | (query == key)
        return mask_function(batch, head, at[query], at[key]) & is_there

    return eager_mask(*arguments, mask_function=sees, **options)


def with_noisy_weights(state: dict[str, Unread], error: float) -> dict[str, Unread]:
    """Noise as from a type that loses this share of the weights' energy."""

    def read(name: str) -> Any:
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        return _noisy(state[name].origin.whole(), error, BLOCK_WEIGHTS, generator)

    matrices = [name for name, tensor in state.items() if tensor.ndim > 1 and tensor.is_floating_point()]
    return state | {
        name: Unread(state[name].shape, torch.float32, Origin(partial(read, name))) for name in matrices
    }


def add_noise_to_inputs(model: Any, error: float) -> None:
    generator = torch.Generator().manual_seed(0)

    def round_input(_: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        return (_noisy(inputs[0], min(error, INPUT_ERROR), INPUT_BLOCK, generator), *inputs[1:])

    for module in model.modules():
        if type(module).__name__ in ("Linear", "Conv1D"):
            module.register_forward_pre_hook(round_input)


def _noisy(values: Any, error: float, block: int, generator: Any) -> Any:
    """A block's step, and so its error, goes by its largest value."""
    blocks = values.reshape(-1, math.gcd(values.shape[-1], block))
    deviation = blocks.abs().amax(dim=1, keepdim=True) * (math.sqrt(error) / USUAL_LARGEST)
    return torch.randn(blocks.shape, generator=generator).mul_(deviation).add_(blocks).reshape(values.shape)

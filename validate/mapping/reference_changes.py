"""Changes to a model in transformers: skipped positions, other routers, and the noise of rounding."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ...convert.checkpoint.lazy import Array

ROUTER = re.compile(r".*\.(gate|router|router\.proj)\.weight")
BLOCK_WEIGHTS = 32
# The largest of 32 normally distributed weights, in standard deviations.
USUAL_LARGEST = 2.35
# ggml rounds a quantized matrix's inputs to 8 bits, in blocks of up to 256.
INPUT_BLOCK, INPUT_ERROR = 256, 2.9e-5


@contextmanager
def at_positions(positions: Sequence[int]) -> Iterator[dict[str, Any]]:
    """The arguments for a run at these positions. transformers' own masks get them in place of indices."""
    if not positions:
        yield {}
        return
    import torch
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, eager_mask

    at = torch.tensor(positions)
    follows = torch.diff(at, prepend=at[:1] - 1) == 1

    def mask(*arguments: Any, mask_function: Any, **options: Any) -> Any:
        def sees(batch: Any, head: Any, query: Any, key: Any) -> Any:
            return mask_function(batch, head, at[query], at[key]) & (follows[query] | (query == key))

        return eager_mask(*arguments, mask_function=sees, **options)

    ALL_MASK_ATTENTION_FUNCTIONS["eager"] = mask
    try:
        # Without a padding mask, transformers takes each gap for the start of another text.
        yield {"position_ids": at[None], "attention_mask": torch.ones_like(at)[None]}
    finally:
        del ALL_MASK_ATTENTION_FUNCTIONS["eager"]


def replace_routers(model: Any, router: Array) -> int:
    """Their biases become zeros, since a bias alone can keep an expert out."""
    import torch

    parameters = dict(model.named_parameters())
    found = [name for name, w in parameters.items() if ROUTER.fullmatch(name) and w.shape == router.shape]
    for name in found:
        parameters[name].copy_(torch.from_numpy(router))
        bias = parameters.get(name.removesuffix("weight") + "bias")
        if bias is not None:
            bias.zero_()
    return len(found)


def imitate_rounding(model: Any, error: float) -> None:
    """Noise as from a type that loses this share of the weights' energy, and from its matrices' inputs."""
    import torch

    torch.manual_seed(0)
    for weights in model.parameters():
        if weights.ndim > 1:
            weights.data = _noisy(weights.data, error, BLOCK_WEIGHTS)

    def round_input(_: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        return (_noisy(inputs[0], min(error, INPUT_ERROR), INPUT_BLOCK), *inputs[1:])

    for module in model.modules():
        if type(module).__name__ in ("Linear", "Conv1D"):
            module.register_forward_pre_hook(round_input)


def _noisy(values: Any, error: float, block: int) -> Any:
    """A block's step, and so its error, goes by its largest value."""
    import torch

    blocks = values.reshape(-1, math.gcd(values.shape[-1], block))
    deviation = blocks.abs().amax(dim=1, keepdim=True) * (math.sqrt(error) / USUAL_LARGEST)
    return torch.randn_like(blocks).mul_(deviation).add_(blocks).reshape(values.shape)

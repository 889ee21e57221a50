"""LoRA on experts and routers, which are parameters and no modules. This imports torch.

peft would add the change to a whole stack at each run, and cannot do so in several threads. So its own
wrapper gives the factors here, and each expert gets its share when it is read.
"""

import re
from collections.abc import Mapping
from typing import Any

import torch

from .unread import Origin, Unread


def with_parameter_lora(
    weight: Unread, name: str, factors: tuple[Any, Any], settings: Mapping[str, Any], is_flagged: bool = False
) -> Unread:
    """`name` is the one that patterns match. transformers flags a module that has its inputs first."""
    import peft
    from peft.tuners.lora.layer import ParamWrapper
    from peft.utils.other import get_pattern_key

    holder = torch.nn.Module()
    holder.weight = torch.nn.Parameter(weight, requires_grad=False)
    holder.is_transposed = _was_taken_as_transposed(str(settings.get("peft_version")), is_flagged)
    rank, alpha = (
        patterns.get(get_pattern_key(list(patterns), name), settings.get(key, 8))
        for key, patterns in (
            ("r", settings.get("rank_pattern") or {}),
            ("lora_alpha", settings.get("alpha_pattern") or {}),
        )
    )
    config = peft.LoraConfig(use_rslora=bool(settings.get("use_rslora")))
    wrapper: Any = ParamWrapper(holder, "default", "weight", config, r=rank, lora_alpha=alpha)
    for layer, factor in zip((wrapper.lora_A, wrapper.lora_B), factors, strict=True):
        layer["default"].load_state_dict({"weight": factor})
    wrapper.requires_grad_(False)
    origin = weight.origin
    if weight.ndim == 2:
        return Unread(
            weight.shape, weight.dtype, Origin(lambda: origin.whole() + wrapper.get_delta_weight("default"))
        )
    left, right, scaling = wrapper.get_delta_factors("default")

    def rows(start: int, stop: int) -> Any:
        base = origin.rows(start, stop) if origin.rows else origin.whole()[start:stop]
        return torch.baddbmm(base, left[start:stop], right[start:stop], alpha=scaling)

    return Unread(weight.shape, weight.dtype, Origin(lambda: rows(0, len(weight)), rows))


def _was_taken_as_transposed(peft_version: str, is_flagged: bool) -> bool:
    """Up to 0.18 peft knew only that layout, and 0.19.0 read the flag the wrong way round."""
    release = [int(number) for number in re.findall(r"\d+", peft_version)[:3]]
    return release < [0, 19] or is_flagged != (release == [0, 19, 0])

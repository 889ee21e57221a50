"""What MLX does to a family's tensors on loading, undone apart from the converter. This imports torch."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from .unread import Origin, Unread

FIRST_STACK = re.compile(r"(.*)\.(switch_mlp|experts|experts\.switch_glu)\.(up_proj|fc1)\.(weight|bias)")
NORMS_FROM_ZERO = re.compile(r".*(_layernorm|\.[qk]_norm|model\.norm)\.weight")
INPUTS_FIRST = ("gpt_oss", "llama4", "llama4_text")


def as_in_transformers(stored: Mapping[str, Unread], model_type: str) -> dict[str, Unread]:
    """Any other source's tensors stay as they are."""
    state = dict(stored)
    for name, tensor in stored.items():
        if stack := FIRST_STACK.fullmatch(name):
            _fuse_experts(state, stack, model_type)
        elif name.endswith(".embed_q.weight"):
            stem = name.removesuffix("embed_q.weight")
            halves = state.pop(name), state.pop(f"{stem}unembed_out.weight")
            state[f"{stem}kv_b_proj.weight"] = _derived(
                lambda k, v: torch.cat([k.mT, v], 1).flatten(0, 1), *halves
            )
        elif _has_channels_last(name, tensor):
            state[name] = _derived(lambda kernel: kernel.movedim(-1, 1), tensor)
    if any("linear_attn.conv1d" in name and _has_channels_last(name, t) for name, t in stored.items()):
        for name in filter(NORMS_FROM_ZERO.fullmatch, stored):
            state[name] = _derived(lambda weight: weight - 1, stored[name])
    if any(
        name.endswith("h.0.attn.c_attn.weight") and len(t) == 3 * t.shape[1] for name, t in stored.items()
    ):
        for name in filter(re.compile(r".*\.c_(attn|proj|fc)\.weight").fullmatch, stored):
            state[name] = _derived(torch.t, stored[name])
        return {re.sub(r"^model\.", "transformer.", name): tensor for name, tensor in state.items()}
    if "vision_tower.patch_embed.proj.weight" in state:
        return {re.sub("^vision_tower", "model.visual", name): tensor for name, tensor in state.items()}
    return state


def _has_channels_last(name: str, tensor: Unread) -> bool:
    if tensor.ndim == 3:
        return "conv" in name and tensor.shape[2] == 1 < tensor.shape[1]
    return tensor.ndim > 3 and "patch" in name and tensor.shape[-1] == 3 != tensor.shape[1]


def _fuse_experts(state: dict[str, Unread], stack: re.Match[str], model_type: str) -> None:
    parent, holder, first, part = stack.groups()
    up = state.pop(stack[0])
    down = state.pop(f"{parent}.{holder}.{'fc2' if first == 'fc1' else 'down_proj'}.{part}")
    gate = state.pop(f"{parent}.{holder}.gate_proj.{part}", None)

    def fused(*matrices: Any) -> Any:
        joined = torch.stack(matrices, 2).flatten(1, 2) if model_type == "gpt_oss" else torch.cat(matrices, 1)
        return joined.mT if model_type in INPUTS_FIRST and part == "weight" else joined

    suffix = "_bias" if part == "bias" else ""
    firsts = {"up_proj": [up]} if gate is None else {"gate_up_proj": [gate, up]}
    for name, matrices in (firsts | {"down_proj": [down]}).items():
        state[f"{parent}.experts.{name}{suffix}"] = _derived(fused, *matrices, by_rows=True)


def _derived(function: Callable[..., Any], *tensors: Unread, by_rows: bool = False) -> Unread:
    def whole() -> Any:
        return function(*(tensor.origin.whole() for tensor in tensors)).contiguous()

    def rows(readers: list[Any], start: int, stop: int) -> Any:
        return function(*(read(start, stop) for read in readers)).contiguous()

    example = function(*(torch.empty(tensor.shape, device="meta") for tensor in tensors))
    readers = [tensor.origin.rows for tensor in tensors]
    origin = Origin(whole, partial(rows, readers) if by_rows and all(readers) else None)
    return Unread(example.shape, torch.float32, origin)

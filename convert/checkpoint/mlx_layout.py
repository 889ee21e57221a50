"""The tensors of a model that mlx-lm or mlx-vlm saved, as transformers would have saved them.

MLX changes a family's tensors as it loads them, packed or not, and saves them so. Nothing in the config says
that. As in MLX itself, their names and shapes tell.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from .lazy import Array, Lazy, stacked
from .stored import Stored

Take = Callable[[str], Lazy]
# By a tensor's name in transformers, the function that makes it from those of MLX.
Restorers = dict[str, Callable[[Take], Lazy]]

MOST_EXPERTS = 1 << 12
STACK = re.compile(
    r"(?P<parent>.*)\.(switch_mlp|experts(\.switch_glu)?)\.(?P<matrix>(gate|up|down)_proj|fc[12])"
    r"\.(?P<part>weight|scales|biases|bias)"
)
NEMOTRON_NAMES = {"fc1": "up_proj", "fc2": "down_proj"}
MIXTRAL_NAMES = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
CONVOLUTION = re.compile(r".*\.(conv1d|conv\.conv)\.weight")
RAISED_NORMS = re.compile(
    r"(layers\.\d+\.(input_layernorm|post_attention_layernorm|self_attn\.[qk]_norm)|norm)\.weight"
)
GPT2_MATRIX = re.compile(r"h\.\d+\.(attn|mlp)\.c_\w+\.weight")
PATCHES = re.compile(r".*\.(patch_embed\.proj|patch_embedding|patch_conv)\.weight")
COLOURS = 3


def renamed(stored: Mapping[str, Stored]) -> dict[str, Stored]:
    """With a tensor for each expert, and with the name that Qwen's vision tower has in transformers."""
    found = {}
    is_qwens_tower = "vision_tower.patch_embed.proj.weight" in stored
    for name, tensor in stored.items():
        stack = STACK.fullmatch(name)
        if not stack or not tensor.shape or not 0 < tensor.shape[0] <= MOST_EXPERTS:
            found[re.sub(r"^vision_tower\.", "visual.", name) if is_qwens_tower else name] = tensor
            continue
        names = MIXTRAL_NAMES if stack["parent"].endswith("block_sparse_moe") else NEMOTRON_NAMES
        matrix = names.get(stack["matrix"], stack["matrix"])
        for expert in range(tensor.shape[0]):
            found[f"{stack['parent']}.experts.{expert}.{matrix}.{stack['part']}"] = tensor.part(expert)
    return found


def restorers(stored: Mapping[str, Stored]) -> Restorers:
    """Empty for a model that is not from MLX."""
    turned = [name for name, t in stored.items() if CONVOLUTION.fullmatch(name) and _is_turned(t.shape)]
    found: Restorers = {name: partial(_with_taps_last, name) for name in turned}
    if any(".linear_attn." in name for name in turned):  # Qwen3.5 and Qwen3-Next keep norms less one.
        found |= {name: partial(_less_one, name) for name in filter(RAISED_NORMS.fullmatch, stored)}
    joint = stored.get("h.0.attn.c_attn.weight")
    # GPTBigCode has the same names and MLX's shapes, but never MLX's prefix.
    if joint and joint.name.startswith("model.") and joint.shape[:1] > joint.shape[1:]:
        found |= {name: partial(_transposed, name) for name in filter(GPT2_MATRIX.fullmatch, stored)}
    for name, tensor in stored.items():
        if name.endswith(".embed_q.weight"):
            attention = name.removesuffix("embed_q.weight")
            found[f"{attention}kv_b_proj.weight"] = partial(_expansion, attention)
        elif (
            PATCHES.fullmatch(name)
            and len(tensor.shape) > 3
            and tensor.shape[1] != tensor.shape[-1] == COLOURS
        ):
            found[name] = partial(_with_colours_second, name)
    return found


def _is_turned(shape: tuple[int, ...]) -> bool:
    return len(shape) == 3 and shape[1] > shape[2] == 1


def _with_taps_last(name: str, take: Take) -> Lazy:
    taps = take(name)
    return taps.reshaped(taps.shape[0], 1, taps.shape[1])


def _less_one(name: str, take: Take) -> Lazy:
    return take(name).plus(-1)


def _transposed(name: str, take: Take) -> Lazy:
    return take(name).transposed()


def _expansion(attention: str, take: Take) -> Lazy:
    """MLX splits the matrix that expands DeepSeek's latent, as llama.cpp does."""
    keys, values = take(f"{attention}embed_q.weight").transposed(), take(f"{attention}unembed_out.weight")
    heads = stacked(keys.shape[0], lambda head: keys.matrix(head).followed_by(values.matrix(head)))
    return heads.reshaped(heads.shape[0] * heads.height, heads.shape[-1])


def _with_colours_second(name: str, take: Take) -> Lazy:
    kernel = take(name)
    outputs, *window, colours = kernel.shape

    def read(start: int, stop: int) -> Array:
        return np.moveaxis(kernel.whole(), -1, 1).reshape(-1, window[-1])[start:stop].copy()

    return replace(kernel, shape=(outputs, colours, *window), read=read)

"""Mamba-2's mixer, which several hybrid families have under names of their own."""

from typing import NamedTuple

import numpy as np

from ...formats.header import u32
from .mapper import Block, Mapper


class Mamba(NamedTuple):
    heads: int
    head_size: int
    groups: int
    state: int
    taps: int
    has_conv_bias: bool


def map_mamba_sizes(m: Mapper, sizes: Mamba) -> None:
    m.key("ssm.conv_kernel", u32(sizes.taps))
    m.key("ssm.state_size", u32(sizes.state))
    m.key("ssm.group_count", u32(sizes.groups))
    m.key("ssm.time_step_rank", u32(sizes.heads))
    m.key("ssm.inner_size", u32(sizes.heads * sizes.head_size))


def map_mamba(block: Block, sizes: Mamba, width: int, source: str) -> None:
    heads, groups, inner = sizes.heads, sizes.groups, sizes.heads * sizes.head_size
    mixed = inner + 2 * groups * sizes.state
    block.copy("ssm_in", f"{source}.in_proj", (inner + mixed + heads, width))
    kernel = block.take(f"{source}.conv1d.weight", (mixed, 1, sizes.taps))
    block.put("ssm_conv1d.weight", kernel.reshaped(mixed, sizes.taps), "F32")
    if sizes.has_conv_bias:
        block.put("ssm_conv1d.bias", block.take(f"{source}.conv1d.bias", (mixed,)))
    block.put("ssm_dt.bias", block.take(f"{source}.dt_bias", (heads,)))
    decay = block.take(f"{source}.A_log", (heads,)).apply("negated exponential", lambda a: -np.exp(a))
    block.put("ssm_a", decay.reshaped(heads, 1), "F32")
    block.put("ssm_d", block.take(f"{source}.D", (heads,)).reshaped(heads, 1), "F32")
    norm = block.take(f"{source}.norm.weight", (inner,))
    block.put("ssm_norm.weight", norm.reshaped(groups, inner // groups), "F32")
    block.copy("ssm_out", f"{source}.out_proj", (width, inner))

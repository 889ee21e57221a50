"""Qwen3: a norm on each head of Q and K. Its rerankers answer yes or no."""

from ..mapping.attention import Heads, map_attention, map_head_norms
from ..mapping.ends import map_verdict
from ..mapping.feed_forward import map_gated
from ..mapping.mapper import Mapper
from . import llama, qwen2


def map_weights(m: Mapper, architecture: str = "qwen3") -> None:
    heads = begin(m, architecture)
    for block in m.blocks():
        llama.map_norms(block, heads)
        map_attention(block, heads)
        map_head_norms(block, heads)
        map_gated(block, heads.width, m.config.size("intermediate_size"))
    if m.kind == "reranker":
        map_verdict(m)


def begin(m: Mapper, architecture: str) -> Heads:
    m.may_rank = architecture == "qwen3"
    m.config.require("attention_bias", False)
    m.config.require("use_qk_norm", True)  # Qwen3-Coder says so, and every Qwen3 does it.
    m.config.require("qkv_bias", False)
    return qwen2.begin(m, architecture)

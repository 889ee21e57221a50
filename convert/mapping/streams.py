"""DeepSeek's hyper-connections: several residual streams, which each part of a layer reads and mixes."""

from ...formats.header import f32, u32
from .mapper import Block, Mapper

# From the published names to transformers'.
STREAM_RENAMES = {r"hc_(attn|ffn)_(fn|base|scale)": r"\1_hc.\2"}


def map_stream_sizes(m: Mapper) -> None:
    m.key("hyper_connection.count", u32(m.config.require("hc_mult", 4)))
    m.key("hyper_connection.sinkhorn_iterations", u32(m.config.size("hc_sinkhorn_iters")))
    m.key("hyper_connection.epsilon", f32(m.config.number("hc_eps")))


def map_stream_mixers(block: Block) -> None:
    streams = block.model.config.size("hc_mult")
    for part in ("attn", "ffn"):
        map_stream_mixer(block, f"hc_{part}_", f"{part}_hc.", (2 + streams) * streams, scales=3)


def map_stream_mixer(block: Block, target: str, source: str, outputs: int, scales: int) -> None:
    """These are small, and steer all else, so they are never rounded."""
    config = block.model.config
    wide = config.size("hc_mult") * config.size("hidden_size")
    for part, shape in (("fn", (outputs, wide)), ("base", (outputs,)), ("scale", (scales,))):
        block.put(f"{target}{part}.weight", block.take(source + part, shape), "F32")


def map_swiglu_limit(m: Mapper, blocks: int) -> None:
    for key in ("swiglu_clamp_exp", "swiglu_clamp_shexp"):
        m.key(key, f32([m.config.number("swiglu_limit")] * blocks))

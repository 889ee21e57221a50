"""GLM-5-Next: Kimi's delta attention, with indexed latent attention in some layers, on several streams."""

import numpy as np

from ...formats.header import f32, flag, u32
from ..checkpoint.weights import renames
from ..mapping.attention import Heads
from ..mapping.ends import begin_decoder, map_decoder_ends
from ..mapping.mapper import Block, Mapper
from ..mapping.prediction import blocks_with_prediction_layers
from ..mapping.streams import STREAM_RENAMES, map_stream_mixers, map_stream_sizes, map_swiglu_limit
from . import deepseek_v3, deepseek_v32
from .llama import map_norms

CONFIG_TYPE = "glm5_next_text"
RENAMES = renames(STREAM_RENAMES | {r"self_attn\.(f_[ab]_proj|dt_bias|A_log)": r"self_attn.forget_gate.\1"})
LINEAR, INDEXED = "linear_attention", "indexed_attention"
# That of the indexer's norm, whatever the config says.
INDEXER_EPSILON = 1e-6


def map_weights(m: Mapper) -> None:
    config = m.config
    heads = begin_decoder(m, "glm5-next")
    config.require("hidden_act", "silu", "swish")
    config.require("attention_bias", False)
    config.accept("indexer_rope_interleave")  # Nothing rotates here.
    latents = deepseek_v3.map_latent_sizes(m, gain=1)
    map_decoder_ends(m, head_needed=True)
    blocks = blocks_with_prediction_layers(m)
    m.layer_kinds = config.per_layer("layer_types", LINEAR, INDEXED)
    linear = [m.layer_kinds[block.index : block.index + 1] == [LINEAR] for block in blocks]
    m.key("attention.head_count_kv", u32([int(not is_linear) for is_linear in linear]))
    _map_delta_sizes(m, heads)
    has_indexer = _map_indexer_sizes(m)
    map_stream_sizes(m)
    map_swiglu_limit(m, len(blocks))
    map_feed_forward = deepseek_v3.feed_forward_mapping(m)
    for block in blocks:
        map_norms(block, heads)
        map_feed_forward(block)
        if not block.predicts:
            map_stream_mixers(block)
        if linear[block.index]:
            _map_delta_attention(block, heads)
            continue
        deepseek_v3.map_latent_attention(block, latents)
        if block.predicts or has_indexer[block.index]:
            _map_indexer(block, heads.width)


def _map_delta_sizes(m: Mapper, heads: Heads) -> None:
    config = m.config
    config.require("linear_num_heads", heads.count)
    m.key("ssm.conv_kernel", u32(config.size("linear_conv_kernel_dim")))
    m.key("kda.head_dim", u32(config.size("linear_head_dim")))
    bound = config.get("linear_lower_bound")
    m.key("kda.gate_lower_bound", None if bound is None else f32(bound))


def _map_delta_attention(block: Block, heads: Heads) -> None:
    config, width = block.model.config, heads.width
    size, taps = config.size("linear_head_dim"), config.size("linear_conv_kernel_dim")
    inner = heads.count * size
    for number, letter in enumerate("qkv"):
        block.copy(f"attn_{letter}", f"self_attn.{letter}_proj", (inner, width))
        if block.has("self_attn.conv1d.weight"):
            joint = block.take("self_attn.conv1d.weight", (3 * inner, 1, taps)).reshaped(3 * inner, taps)
            kernel = joint.outputs(range(number * inner, (number + 1) * inner), letter)
        else:
            kernel = block.take(f"self_attn.{letter}_conv1d.weight", (inner, 1, taps))
        block.put(f"ssm_conv1d_{letter}.weight", kernel.reshaped(inner, 1, taps), "F32")
    for target, source in (("f", "forget_gate.f"), ("g", "g")):
        block.copy(f"ssm_{target}_a", f"self_attn.{source}_a_proj", (size, width))
        block.copy(f"ssm_{target}_b", f"self_attn.{source}_b_proj", (inner, size))
    decay = block.take("self_attn.forget_gate.A_log", (heads.count,))
    block.put("ssm_a", decay.apply("negated exponential", lambda a: -np.exp(a)))
    block.put("ssm_dt.bias", block.take("self_attn.forget_gate.dt_bias", (inner,)))
    block.copy("ssm_beta", "self_attn.b_proj", (heads.count, width))
    block.copy("ssm_norm", "self_attn.o_norm", (size,))
    block.copy("attn_output", "self_attn.o_proj", (width, inner))


def _map_indexer_sizes(m: Mapper) -> list[bool]:
    has_indexer = [kind == "full" for kind in deepseek_v32.map_indexer_sizes(m)]
    m.key("attention.indexer.types", flag(has_indexer), implied=flag([True] * len(has_indexer)))
    m.key("attention.indexer.kpool", u32(m.config.size("index_kpool", least=2)))
    m.key("attention.indexer.kpool_select_tail", flag(bool(m.config.get("index_kpool_always_select_tail"))))
    m.key("attention.layer_norm_epsilon", f32(INDEXER_EPSILON))
    return has_indexer


def _map_indexer(block: Block, width: int) -> None:
    size, pooled = map(block.model.config.size, ("index_head_dim", "index_kpool"))
    deepseek_v32.map_indexer(block)
    for part, shape in (("gate", (size, width)), ("ape", (pooled, size))):
        tensor = block.take(f"self_attn.indexer.index_kpool_compress_{part}", shape)
        block.put(f"indexer_compressor_{part}.weight", tensor, "F32")

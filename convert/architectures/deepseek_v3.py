"""DeepSeek-V3 and R1: latent attention, dense first layers, then grouped experts beside shared ones."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ...formats.header import f32, u32
from ..checkpoint.lazy import Lazy
from ..mapping.attention import paired_order
from ..mapping.ends import begin_decoder, map_decoder_ends
from ..mapping.feed_forward import (
    map_biased_router,
    map_dense_layers,
    map_experts,
    map_gated,
    map_sigmoid_routing,
)
from ..mapping.mapper import Block, Mapper
from ..mapping.prediction import blocks_with_prediction_layers
from ..mapping.rope import map_rope, map_yarn_frequencies, read_rope, yarn_amplitude, yarn_factor, yarn_gain
from .llama import map_norms

# The norms of the two latents have this epsilon whatever the config says, and llama.cpp's have the config's.
LATENT_EPSILON = 1e-6
# At these depths llama.cpp assumes that Q has no latent.
LITE_DEPTHS = (26, 27)


@dataclass(frozen=True)
class Latents:
    """A head of Q or K has `still` elements, then `rotating` ones. `query_scales` are for those two parts."""

    width: int
    heads: int
    query_rank: int
    rank: int
    still: int
    rotating: int
    value_size: int
    query_scales: tuple[float, float]
    # The factor on the latents before their norms.
    gain: float


def map_weights(m: Mapper, architecture: str = "deepseek2") -> list[Block]:
    config = m.config
    heads = begin_decoder(m, architecture)
    config.require("hidden_act", "silu", "swish")
    config.require("attention_bias", False)
    config.require("num_key_value_heads", heads.count)
    m.key("vocab_size", u32(config.size("vocab_size")))
    # A norm's epsilon counts for less by the square of whatever scales its input.
    latents = map_latent_sizes(m, gain=math.sqrt(config.number("rms_norm_eps") / LATENT_EPSILON))
    map_decoder_ends(m)
    blocks = blocks_with_prediction_layers(m)
    map_feed_forward = feed_forward_mapping(m)
    for block in blocks:
        map_norms(block, heads)
        map_latent_attention(block, latents)
        map_feed_forward(block)
    return blocks


def feed_forward_mapping(m: Mapper) -> Callable[[Block], None]:
    """Write the keys, and give the function that maps one layer."""
    config = m.config
    experts = map_sigmoid_routing(m)
    inner = config.size("intermediate_size", experts.inner)
    shared = config.size("n_shared_experts")
    dense = map_dense_layers(m)
    m.key("feed_forward_length", u32(inner))
    m.key("expert_shared_count", u32(shared))

    def map_layer(block: Block) -> None:
        if block.index < dense:
            map_gated(block, experts.width, inner)
            return
        map_biased_router(block, experts)
        map_experts(block, experts)
        map_gated(block, experts.width, shared * experts.inner, "mlp.shared_experts", "_shexp")

    return map_layer


def map_latent_sizes(m: Mapper, gain: float) -> Latents:
    config = m.config
    config.accept("qk_head_dim")
    query_rank = config.size("q_lora_rank", 0, least=0)
    rank = config.size("kv_lora_rank")
    still = config.size("qk_nope_head_dim")
    rotating = config.size("qk_rope_head_dim", least=0)
    if m.architecture == "deepseek2" and query_rank and config.size("num_hidden_layers") in LITE_DEPTHS:
        config.refuse("q_lora_rank", "llama.cpp takes a model of this depth to have none")
    # To llama.cpp's cache this is one head of K and V: the latent, and the part that rotates.
    m.key("attention.head_count_kv", u32(1))
    m.key("attention.key_length", u32(rank + rotating))
    m.key("attention.value_length", u32(rank))
    m.key("attention.key_length_mla", u32(still + rotating))
    m.key("attention.value_length_mla", u32(config.size("v_head_dim")))
    m.key("attention.q_lora_rank", u32(query_rank), implied=u32(0))
    m.key("attention.kv_lora_rank", u32(rank))
    width = config.size("hidden_size")
    heads = config.size("num_attention_heads")
    m.key("rope.dimension_count", u32(rotating))
    scales = _map_positions(m, rotating) if rotating else (1.0, 1.0)
    return Latents(width, heads, query_rank, rank, still, rotating, config.size("v_head_dim"), scales, gain)


def _map_positions(m: Mapper, size: int) -> tuple[float, float]:
    """Give the factors on Q that turn llama.cpp's YaRN gains into the source's."""
    rope = read_rope(m, size, ("default", "yarn"))
    if rope.type == "default":
        map_rope(m, rope)
        return 1.0, 1.0
    m.key("rope.freq_base", f32(rope.base))
    map_yarn_frequencies(m, rope)
    factor = yarn_factor(m, rope)
    weight = rope.number("mscale_all_dim") if rope.parameters.get("mscale_all_dim") else 0.0
    m.key("rope.scaling.yarn_log_multiplier", f32(0.1 * weight), implied=f32(0.0))
    # Without that weight, llama.cpp applies YaRN's usual gain to the rotation and again to the scores.
    surplus = 1.0 if weight else yarn_gain(factor)
    return surplus**-2, surplus**-4 * yarn_amplitude(rope, factor) ** 2


def map_latent_attention(block: Block, sizes: Latents) -> None:
    width, heads, rank, still, rotating = sizes.width, sizes.heads, sizes.rank, sizes.still, sizes.rotating
    gain = sizes.gain
    if sizes.query_rank:
        latent = block.take("self_attn.q_a_proj.weight", (sizes.query_rank, width))
        block.put("attn_q_a.weight", latent.times(gain))
        block.copy("attn_q_a_norm", "self_attn.q_a_layernorm", (sizes.query_rank,))
    name = "q_b" if sizes.query_rank else "q"
    query = block.take(
        f"self_attn.{name}_proj.weight", (heads * (still + rotating), sizes.query_rank or width)
    )
    query = query.times(np.tile(np.repeat(sizes.query_scales, [still, rotating]), heads))
    block.put(f"attn_{name}.weight", _paired(block, query, still, rotating))

    latent = block.take("self_attn.kv_a_proj_with_mqa.weight", (rank + rotating, width))
    latent = latent.times(np.repeat([gain, 1.0], [rank, rotating]))
    block.put("attn_kv_a_mqa.weight", _paired(block, latent, rank, rotating))
    block.copy("attn_kv_a_norm", "self_attn.kv_a_layernorm", (rank,))

    # llama.cpp never expands the latent: it takes Q into the latent's space, and V out of it.
    both = still + sizes.value_size
    expansion = block.take("self_attn.kv_b_proj.weight", (heads * both, rank)).reshaped(heads, both, rank)
    block.put("attn_k_b.weight", expansion.outputs(range(still), "keys").transposed())
    block.put("attn_v_b.weight", expansion.outputs(range(still, both), "values"))
    block.copy("attn_output", "self_attn.o_proj", (width, heads * sizes.value_size))


def _paired(block: Block, tensor: Lazy, still: int, rotating: int) -> Lazy:
    if block.model.config.get("rope_interleave", True):
        return tensor
    head = np.concatenate([np.arange(still), still + paired_order(1, rotating)])
    return tensor.outputs(
        np.arange(tensor.height).reshape(-1, len(head))[:, head].reshape(-1), "paired for RoPE"
    )

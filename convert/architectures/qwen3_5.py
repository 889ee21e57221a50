"""Qwen3.5: gated delta nets, with gated full attention in some layers. Norms are stored less one."""

from collections.abc import Callable

import numpy as np

from ...formats.header import flag, u32
from ..mapping.attention import FULL, Heads, map_head_norms
from ..mapping.ends import begin_decoder, map_decoder_ends
from ..mapping.feed_forward import map_gated
from ..mapping.mapper import Block, Mapper
from ..mapping.prediction import qwen_prediction_layers
from ..mapping.rope import SECTION_KEYS, map_rope, map_sections, read_rope

CONFIG_TYPE = "qwen3_5_text"
LINEAR = "linear_attention"
USUAL_INTERVAL = 4
USUAL_SECTIONS = [11, 11, 10]


def map_weights(m: Mapper) -> None:
    width = m.config.size("hidden_size")
    inner = m.config.size("intermediate_size")
    for block in blocks_with_attention(m, "qwen35"):
        map_gated(block, width, inner)
    m.key("feed_forward_length", u32(inner))


def blocks_with_attention(
    m: Mapper, architecture: str, delta_net: Callable[[Block, int], None] | None = None
) -> list[Block]:
    """Map everything but the feed-forward layers. Qwen3-Next has a `delta_net` of its own, and plain RoPE."""
    heads = begin_hybrid(m, architecture, with_sections=not delta_net)
    map_decoder_ends(m, plus=1)
    blocks = [*m.blocks(), *qwen_prediction_layers(m)]
    linear = map_linear_layers(m, FULL, len(blocks))
    for block in blocks:
        block.copy("attn_norm", "input_layernorm", (heads.width,), plus=1)
        block.copy("post_attention_norm", "post_attention_layernorm", (heads.width,), plus=1)
        if linear[block.index]:
            (delta_net or map_delta_net)(block, heads.width)
        else:
            map_gated_attention(block, heads)
    return blocks


def begin_hybrid(m: Mapper, architecture: str, with_sections: bool = True) -> Heads:
    config = m.config
    heads = begin_decoder(m, architecture)
    config.require("hidden_act", "silu", "swish")
    config.require("attention_bias", False)
    config.require("attn_output_gate", True)
    map_rope(m, rope := read_rope(m, heads.size, partial=True, also=SECTION_KEYS))
    if with_sections:
        map_sections(m, rope, USUAL_SECTIONS, interleaved=True)
    _map_delta_net_sizes(m)
    return heads


def map_linear_layers(m: Mapper, other_kind: str, blocks: int) -> list[bool]:
    """Which of so many blocks have a delta net. A prediction layer never has."""
    m.layer_kinds = m.config.per_layer("layer_types", LINEAR, other_kind)
    linear = [kind == LINEAR for kind in m.layer_kinds]
    usual = [(n + 1) % USUAL_INTERVAL != 0 for n in range(len(linear))]
    m.key("full_attention_interval", u32(USUAL_INTERVAL) if linear == usual else None)
    linear += [False] * (blocks - len(linear))
    m.key("attention.recurrent_layers", flag(linear), implied=flag(usual))
    return linear


def _map_delta_net_sizes(m: Mapper) -> None:
    config = m.config
    size = config.size("linear_key_head_dim")
    value_heads = config.size("linear_num_value_heads")
    config.require("linear_value_head_dim", size)
    if value_heads % config.size("linear_num_key_heads"):
        config.refuse("linear_num_key_heads", f"it must divide linear_num_value_heads ({value_heads})")
    m.key("ssm.conv_kernel", u32(config.size("linear_conv_kernel_dim")))
    m.key("ssm.state_size", u32(size))
    m.key("ssm.group_count", u32(config.size("linear_num_key_heads")))
    m.key("ssm.time_step_rank", u32(value_heads))
    m.key("ssm.inner_size", u32(value_heads * size))


def map_gated_attention(block: Block, heads: Heads) -> None:
    # Each head of Q is followed by its gate.
    block.copy("attn_q", "self_attn.q_proj", (2 * heads.count * heads.size, heads.width))
    block.copy("attn_k", "self_attn.k_proj", (heads.kv_count * heads.size, heads.width))
    block.copy("attn_v", "self_attn.v_proj", (heads.kv_count * heads.size, heads.width))
    block.copy("attn_output", "self_attn.o_proj", (heads.width, heads.count * heads.size))
    map_head_norms(block, heads, plus=1)


def map_delta_net(block: Block, width: int) -> None:
    config = block.model.config
    size = config.size("linear_key_head_dim")
    kernel = config.size("linear_conv_kernel_dim")
    key_heads = config.size("linear_num_key_heads")
    value_heads = config.size("linear_num_value_heads")
    keys, values = 2 * key_heads * size, value_heads * size
    mixed = block.take("linear_attn.in_proj_qkv.weight", (keys + values, width))

    # The source keeps the value heads of one key head together. ggml broadcasts by repeating the whole row.
    label = "value heads tiled"
    by_head = np.arange(value_heads).reshape(key_heads, -1).T.reshape(-1)
    by_element = (by_head[:, None] * size + np.arange(size)).reshape(-1)
    after_keys = np.concatenate([np.arange(keys), keys + by_element])

    block.put("attn_qkv.weight", mixed.outputs(after_keys, label))
    for target, source, shape, order in (
        ("attn_gate.weight", "in_proj_z.weight", (values, width), by_element),
        ("ssm_alpha.weight", "in_proj_a.weight", (value_heads, width), by_head),
        ("ssm_beta.weight", "in_proj_b.weight", (value_heads, width), by_head),
        ("ssm_dt.bias", "dt_bias", (value_heads,), by_head),
    ):
        block.put(target, block.take(f"linear_attn.{source}", shape).outputs(order, label))
    decay = block.take("linear_attn.A_log", (value_heads,)).apply("negated exponential", lambda a: -np.exp(a))
    block.put("ssm_a", decay.outputs(by_head, label))
    taps = block.take("linear_attn.conv1d.weight", (keys + values, 1, kernel)).reshaped(keys + values, kernel)
    block.put("ssm_conv1d.weight", taps.outputs(after_keys, label), fixed_type="F32")
    block.copy("ssm_norm", "linear_attn.norm", (size,))
    block.put(
        "ssm_out.weight",
        block.take("linear_attn.out_proj.weight", (width, values)).columns(by_element, label),
    )

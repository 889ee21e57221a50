"""Inkling 2: attention by relative position, short convolutions, and layers that attend to earlier ones."""

from functools import partial

import numpy as np

from ...core.errors import SourceError
from ...formats.header import f32, flag, u32
from ..checkpoint.config import refuse_setting
from ..checkpoint.lazy import Lazy
from ..checkpoint.mlx_layout import Take
from ..checkpoint.weights import renames
from ..mapping.attention import Heads
from ..mapping.ends import begin_decoder
from ..mapping.feed_forward import Experts, map_biased_router, map_expert_sizes
from ..mapping.mapper import Block, Mapper

CONFIG_TYPE = "inkling2_text"
RENAMES = renames({
    "^unembed": "lm_head", "^embed": "embed_tokens", "^embed_norm": "embed_tokens.embed_norm",
    "attn": "self_attn", r"w([qkv])_d[uv]": r"\1_proj.linear", r"([kv])_sconv": r"\1_proj.sconv",
    "rel_logits_proj": "relative_position_bias", "wr_du": "relative_position_bias.linear",
    "q_l2_clip": "q_proj.norm", "rel_l2_clip": "relative_position_bias.norm",
    "wo_ud": "o_proj.linear", "gate_attn": "o_proj.gate_proj", "attn_sink_proj": "sink_proj",
    "attn_sconv": "post_attention_convolution", "mlp_sconv": "post_mlp_convolution",
    r"(\w*(?:convolution|sconv))\.weight": r"\1.conv1d.weight", "static_w": "static_weight",
    "weight_proj$": "weight_proj.weight", r"w2_weight(\w*)": r"down_proj\1",
    "attn_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm",
    r"([qkv])_input_norm": r"\1_input_layernorm", r"gate\.bias": "gate.e_score_correction_bias",
    r"attn_res\.mlp_queries\.(\d+)": r"layers.\1.mlp_input.query",
    r"attn_res\.output_query": "final_input.query",
})  # fmt: skip
SLIDING, FULL = "hybrid_sliding", "hybrid"


def map_weights(m: Mapper, architecture: str = "inkling2") -> list[Block]:
    config = m.config
    full = begin_decoder(m, architecture)
    sliding = Heads(
        full.width, *map(config.size, ("swa_num_attention_heads", "swa_num_key_value_heads", "swa_head_dim"))
    )
    m.layer_kinds = config.per_layer("layer_types", SLIDING, FULL)
    slides = [kind == SLIDING for kind in m.layer_kinds]
    local = [number for number, is_sliding in enumerate(slides) if is_sliding]
    if (
        config.get("local_layer_ids", local) != local
    ):  # Inkling's own code reads this, and transformers does not.
        refuse_setting(
            "local_layer_ids", config.get("local_layer_ids"), "layer_types says otherwise", SourceError
        )
    by_layer = [sliding if is_sliding else full for is_sliding in slides]
    m.key("attention.head_count", u32([heads.count for heads in by_layer]))
    m.key("attention.head_count_kv", u32([heads.kv_count for heads in by_layer]))
    m.key("attention.key_length_swa", u32(sliding.size))
    m.key("attention.value_length_swa", u32(sliding.size))
    m.key("attention.sliding_window_pattern", flag(slides))
    _map_settings(m)
    experts = map_expert_sizes(m, "n_routed_experts", "moe_intermediate_size")
    m.skip(r"mtp\..*|.*\b(markov_head|nextn_predict).*", "the layers that predict further tokens")
    _map_ends(m, full.width)
    blocks = m.blocks()
    for block, heads, is_sliding in zip(blocks, by_layer, slides, strict=True):
        _map_inputs(block, heads.width, is_sliding)
        _map_attention(block, heads, is_sliding)
        _map_relative_bias(block, heads, is_sliding)
        _map_experts(block, experts)
        _map_convolution(block, "attn_post_conv", "post_attention_convolution", heads.width)
        _map_convolution(block, "ffn_post_conv", "post_mlp_convolution", heads.width)
    return blocks


def _map_settings(m: Mapper) -> None:
    config = m.config
    config.require("hidden_act", "silu", "swish")
    config.require("scoring_func", "sigmoid")
    for key in ("use_value_norm_no_gamma", "attn_res_normalize_values"):
        config.require(key, True)
    m.key("rope.dimension_count", u32(0))
    for key, setting in {
        "attention.sliding_window": "sliding_window_size",
        "attention.relative_length": "d_rel",
        "attention.relative_extent": "rel_extent",
        "attention.log_scale_floor": "log_scaling_n_floor",
        "attn_res.block_size": "n_layers_per_attn_res_block",
        "shortconv.l_cache": "conv_kernel_size",
        "expert_feed_forward_length": "moe_intermediate_size",
    }.items():
        m.key(key, u32(config.size(setting)))
    for key, setting in {
        "attention.layer_norm_rms_epsilon": "rms_norm_eps",
        "attention.qk_clip": "qk_l2_clip_threshold",
        "attention.relative_clip": "rel_l2_clip_threshold",
        "attention.log_scale_alpha": "log_scaling_alpha",
        "activation.situ_beta": "mlp_gate_softcap",
        "activation.situ_linear_beta": "mlp_up_softcap",
        "expert_weights_scale": "route_scale",
        "final_logit_softcapping": "final_logit_softcapping",
    }.items():
        m.key(key, f32(config.number(setting)))


def _map_ends(m: Mapper, width: int) -> None:
    """The rows that only pad the two tables are left out. The head may have been saved without them."""
    padded, rows = m.config.size("vocab_size"), m.config.size("unpadded_vocab_size")
    if rows > padded:
        m.config.refuse("unpadded_vocab_size", f"vocab_size is only {padded}")
    m.key("vocab_size", u32(rows))
    m.key("vocab_size_unpadded", u32(rows))
    for target, source in (("token_embd.weight", "embed_tokens.weight"), ("output.weight", "lm_head.weight")):
        table = m.take(source, (rows if m.stored_shape(source) == (rows, width) else padded, width))
        m.put(target, table.outputs(range(rows), "without padding"))
    m.copy("token_embd_norm", "embed_tokens.embed_norm", (width,))
    m.copy("output_norm", "norm", (width,))
    m.put("output_res_query.weight", m.take("final_input.query", (width,)))


def _map_inputs(block: Block, width: int, is_sliding: bool) -> None:
    """Full attention mixes and norms an input each for Q, K and V."""
    if block.index:
        published = f"attn_res.attn_queries.{block.index - 1}"
        shape = (width,) if is_sliding else (3, width)
        holder, name = (
            (block.model, published) if block.model.has(published) else (block, "attention_input.query")
        )
        block.put("attn_res_query.weight", holder.take(name, shape), "F32")
    block.put("ffn_res_query.weight", block.take("mlp_input.query", (width,)))
    block.copy("ffn_norm", "post_attention_layernorm", (width,))
    if is_sliding:
        block.copy("attn_norm", "input_layernorm", (width,))
        return
    for letter in "qkv":
        block.copy(f"attn_{letter}_inp_norm", f"{letter}_input_layernorm", (width,))


def _map_attention(block: Block, heads: Heads, is_sliding: bool) -> None:
    width, inner, shared = heads.width, heads.count * heads.size, heads.kv_count * heads.size
    taps = block.model.config.size("conv_kernel_size")
    block.copy("attn_q", "self_attn.q_proj.linear", (inner, width))
    block.put(
        "attn_q_clip.weight", block.take("self_attn.q_proj.norm.scale", (heads.count, heads.size)), "F32"
    )
    for letter in "kv":
        source, target = f"self_attn.{letter}_proj.sconv", f"attn_{letter}_conv"
        block.copy(f"attn_{letter}", f"self_attn.{letter}_proj.linear", (shared, width))
        if is_sliding:
            _map_convolution(block, target, source, shared)
            continue
        newest_first = block.take(f"{source}.static_weight", (taps, shared)).transposed()
        block.put(f"{target}.weight", newest_first.columns(range(taps)[::-1], "oldest first"), "F32")
        block.copy(f"{target}_proj", f"{source}.weight_proj", (heads.kv_count * taps, width))
    block.copy("attn_sink_proj", "self_attn.sink_proj", (heads.count, width))
    block.copy("attn_gate", "self_attn.o_proj.gate_proj", (inner, width))
    block.copy("attn_output", "self_attn.o_proj.linear", (width, inner))


def _map_relative_bias(block: Block, heads: Heads, is_sliding: bool) -> None:
    config, source = block.model.config, "self_attn.relative_position_bias"
    size, extent = config.size("d_rel"), config.size("sliding_window_size" if is_sliding else "rel_extent")
    block.copy("attn_rel", f"{source}.linear", (heads.count * size, heads.width))
    block.put("attn_rel_clip.weight", block.take(f"{source}.norm.scale", (heads.count, size)), "F32")
    block.put("attn_rel_bias.weight", block.take(f"{source}.proj", (size, extent)).transposed(), "F32")


def _map_convolution(block: Block, target: str, source: str, channels: int) -> None:
    taps = block.model.config.size("conv_kernel_size")
    kernel = block.take(f"{source}.conv1d.weight", (channels, 1, taps))
    block.put(f"{target}.weight", kernel.reshaped(channels, taps), "F32")


def _map_experts(block: Block, experts: Experts) -> None:
    map_biased_router(block, experts)
    weights, source = block.model.weights, f"{block.source}mlp.experts"
    if weights and weights.has(f"{source}.w13_weight"):
        weights.restorers[f"{source}.gate_up_proj"] = partial(_gates_first, f"{source}.w13_weight")
    for name, shape in (
        ("gate_up", (2 * experts.inner, experts.width)),
        ("down", (experts.width, experts.inner)),
    ):
        block.put(f"ffn_{name}_exps.weight", block.take(f"mlp.experts.{name}_proj", (experts.count, *shape)))


def _gates_first(name: str, take: Take) -> Lazy:
    """As published, the rows of the gate and of the other matrix take turns."""
    joint = take(name)
    return joint.outputs(np.argsort(np.arange(joint.height) % 2, kind="stable"), "gates first")

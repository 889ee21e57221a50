"""DeepSeek-V4: a short window beside compressed keys, on several streams. Early layers route by token id."""

from dataclasses import replace

import numpy as np

from ...core.errors import SourceError
from ...formats.header import f32, flag, u32
from ..checkpoint.lazy import Array
from ..checkpoint.weights import renames
from ..mapping.attention import SLIDING, Heads
from ..mapping.ends import begin_decoder, map_decoder_ends
from ..mapping.feed_forward import Experts, map_biased_router, map_expert_sizes, map_experts, map_gated
from ..mapping.mapper import TWO_CAUSES, Block, Mapper
from ..mapping.rope import map_yarn_frequencies, read_rope, yarn_amplitude, yarn_factor
from ..mapping.streams import (
    STREAM_RENAMES,
    map_stream_mixer,
    map_stream_mixers,
    map_stream_sizes,
    map_swiglu_limit,
)
from . import deepseek_v32
from .llama import map_norms

RENAMES = renames({
    "^embed": "embed_tokens", "^head": "lm_head", r"hc_head_(\w+)": r"hc_head.hc_\1", **STREAM_RENAMES,
    "attn": "self_attn", "ffn": "mlp", "attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm",
    r"self_attn\.indexer(\.compressor)?": "self_attn.compressor.indexer",
    r"indexer\.weights_proj": "indexer.scorer.weights_proj",
    r"(self_attn|compressor|indexer)\.norm": r"\1.kv_norm", "q_norm": "q_a_norm",
    r"w(q_a|q_b|kv|gate|o_a|o_b)": r"\1_proj", "ape": "position_bias", "attn_sink": "sinks",
    r"gate\.bias": "gate.e_score_correction_bias", "w1": "gate_proj", "w2": "down_proj", "w3": "up_proj",
})  # fmt: skip
SPARSE, HEAVY = "compressed_sparse_attention", "heavily_compressed_attention"
# How many tokens make one compressed key. llama.cpp knows only these.
RATIOS = {SPARSE: 4, HEAVY: 128}
# llama.cpp's number for this way of scoring experts.
SQRT_SOFTPLUS = 4


def map_weights(m: Mapper) -> None:
    config = m.config
    heads = begin_decoder(m, "deepseek4")
    config.require("hidden_act", "silu", "swish")
    config.require("attention_bias", False)
    config.require("mlp_bias", False)
    config.require("num_key_value_heads", 1)
    config.require("compress_rates", RATIOS)
    # llama.cpp would give that layer the model's last mixer in place of its own.
    config.accept("num_nextn_predict_layers")
    m.skip(r"mtp\..*", "the layers that predict further tokens")
    map_decoder_ends(m, head_needed=True)
    blocks = m.blocks()
    m.layer_kinds = config.per_layer("layer_types", SLIDING, SPARSE, HEAVY)
    if SPARSE not in m.layer_kinds:
        config.refuse("layer_types", f"llama.cpp crashes without a layer of {SPARSE}")
    _map_attention_sizes(m, heads)
    map_stream_sizes(m)
    m.key("embedding_length_out", u32(heads.width * config.size("hc_mult")))
    map_stream_mixer(m, "output_hc_", "hc_head.hc_", config.size("hc_mult"), scales=1)
    experts, hashed = _map_routing(m)
    map_swiglu_limit(m, len(blocks))
    for block in blocks:
        map_norms(block, heads)
        map_stream_mixers(block)
        _map_attention(block, heads)
        (_map_hashed_router if block.index < hashed else map_biased_router)(block, experts)
        map_experts(block, experts)
        map_gated(block, heads.width, experts.inner, "mlp.shared_experts", "_shexp")


def _map_attention_sizes(m: Mapper, heads: Heads) -> None:
    config = m.config
    config.accept("rope_theta", "compress_rope_theta", "qk_rope_head_dim")
    plain = read_rope(m, heads.size, ("default",), "main", partial=True)
    compressed = read_rope(m, heads.size, ("default", "yarn"), "compress", partial=True)
    if plain.size != compressed.size:
        config.refuse("rope_parameters", "llama.cpp rotates the same part of a head in all layers")
    m.key("rope.dimension_count", u32(plain.size))
    m.key("rope.freq_base", f32(plain.base))
    m.key("attention.compress_rope_freq_base", f32(compressed.base))
    if compressed.type == "yarn":
        if yarn_amplitude(compressed, yarn_factor(m, compressed)) != 1:
            config.refuse("rope_parameters", "llama.cpp takes YaRN here only with an attention_factor of 1")
        map_yarn_frequencies(m, compressed)
    m.key("attention.q_lora_rank", u32(config.size("q_lora_rank")))
    m.key("attention.sliding_window", u32(config.size("sliding_window")))
    m.key("attention.output_group_count", u32(config.size("o_groups")))
    m.key("attention.output_lora_rank", u32(config.size("o_lora_rank")))
    m.key("attention.compress_ratios", u32([RATIOS.get(kind, 0) for kind in m.layer_kinds]))
    deepseek_v32.map_indexer_sizes(m)
    if config.size("index_head_dim") == heads.size:
        config.refuse("index_head_dim", "llama.cpp crashes if head_dim is the same")


def _map_attention(block: Block, heads: Heads) -> None:
    config, kind = block.model.config, block.model.layer_kinds[block.index]
    rank, groups = config.size("q_lora_rank"), config.size("o_groups")
    reduced, inner = groups * config.size("o_lora_rank"), heads.count * heads.size
    block.put("attn_sinks.weight", block.take("self_attn.sinks", (heads.count,)))
    block.copy("attn_q_a", "self_attn.q_a_proj", (rank, heads.width))
    block.copy("attn_q_a_norm", "self_attn.q_a_norm", (rank,))
    block.copy("attn_q_b", "self_attn.q_b_proj", (inner, rank))
    block.copy("attn_kv", "self_attn.kv_proj", (heads.size, heads.width))
    block.copy("attn_kv_a_norm", "self_attn.kv_norm", (heads.size,))
    # Each group of heads has a matrix of its own, and importance values of its own.
    by_group = block.take("self_attn.o_a_proj.weight", (reduced, inner // groups))
    block.put("attn_output_a.weight", by_group.reshaped(groups, reduced // groups, inner // groups))
    block.copy("attn_output_b", "self_attn.o_b_proj", (heads.width, reduced))
    if kind != SLIDING:
        _map_compressor(block, "attn_compressor", "self_attn.compressor", heads.size, kind)
    if kind == SPARSE:
        indexer, count, size = (
            "self_attn.compressor.indexer",
            *map(config.size, ("index_n_heads", "index_head_dim")),
        )
        _map_compressor(block, "indexer_compressor", indexer, size, kind)
        block.copy("indexer.attn_q_b", f"{indexer}.q_b_proj", (count * size, rank))
        block.copy("indexer.proj", f"{indexer}.scorer.weights_proj", (count, heads.width))


def _map_compressor(block: Block, target: str, source: str, size: int, kind: str) -> None:
    width = block.model.config.size("hidden_size")
    outputs = 2 * size if kind == SPARSE else size  # Its groups overlap.
    block.copy(f"{target}_kv", f"{source}.kv_proj", (outputs, width))
    block.copy(f"{target}_gate", f"{source}.gate_proj", (outputs, width))
    block.copy(f"{target}_norm", f"{source}.kv_norm", (size,))
    block.put(f"{target}_ape.weight", block.take(f"{source}.position_bias", (RATIOS[kind], outputs)), "F32")


def _map_routing(m: Mapper) -> tuple[Experts, int]:
    """And the number of layers that route by token id."""
    config = m.config
    config.require("scoring_func", "sqrtsoftplus")
    config.require("norm_topk_prob", True)
    config.accept("expert_dtype")
    experts = map_expert_sizes(m, "n_routed_experts", "moe_intermediate_size")
    kinds = config.per_layer("mlp_layer_types", "hash_moe", "moe")
    hashed = kinds.count("hash_moe")
    if "hash_moe" in kinds[hashed:]:
        config.refuse("mlp_layer_types", "llama.cpp routes by token id only in the first layers")
    m.key("hash_layer_count", u32(hashed))
    m.key("expert_feed_forward_length", u32(experts.inner))
    m.key("expert_shared_count", u32(config.require("n_shared_experts", 1)))
    m.key("expert_gating_func", u32(SQRT_SOFTPLUS))
    m.key("expert_weights_scale", f32(config.number("routed_scaling_factor")))
    m.key("expert_weights_norm", flag(True))
    return experts, hashed


def _map_hashed_router(block: Block, experts: Experts) -> None:
    config = block.model.config
    block.copy("ffn_gate_inp", "mlp.gate", (experts.count, experts.width))
    block.model.skip(rf"layers\.{block.index}\.mlp\.gate\.e_score_correction_bias")
    ids = block.take_integers(
        "mlp.gate.tid2eid", (config.size("vocab_size"), config.size("num_experts_per_tok"))
    )

    def checked(start: int, stop: int) -> Array:
        rows = ids.read(start, stop)
        if rows.min() < 0 or rows.max() >= experts.count:
            raise SourceError(
                f"{ids.derivation} names other experts than the {experts.count} there are.", TWO_CAUSES
            )
        return rows.astype(np.int32)

    table = replace(ids, read=checked)
    block.put(
        "ffn_gate_tid2eid.weight", replace(table.apply("as ids", lambda rows: rows), packed=table), "I32"
    )

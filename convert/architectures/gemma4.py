"""Gemma 4: wider heads in the full layers, shared caches, an embedding for each layer, optional experts."""

from dataclasses import replace

from ...formats.header import Value, f32, u32
from ..checkpoint.config import whole_number
from ..checkpoint.lazy import computed
from ..mapping.attention import FULL, SLIDING, Heads, map_window
from ..mapping.ends import map_decoder_ends
from ..mapping.feed_forward import Experts, map_expert_sizes, map_experts, map_gated
from ..mapping.mapper import Block, Mapper
from ..mapping.rope import map_rope, read_rope
from . import gemma2

CONFIG_TYPE = "gemma4_text"


def map_weights(m: Mapper) -> None:
    config = m.config
    local = gemma2.begin(m, "gemma4")
    sliding = map_window(m, config.size("sliding_window"), period=None)
    heads = _map_heads(m, local, sliding)
    own_caches = _map_cache_sharing(m, sliding)
    cap = config.number("final_logit_softcapping") if config.get("final_logit_softcapping") else 0.0
    m.key("final_logit_softcapping", f32(cap), implied=f32(30.0))
    map_decoder_ends(m)
    per_layer = _map_layer_embeddings(m, local.width, len(sliding))
    experts = _map_expert_sizes(m)

    inner = config.size("intermediate_size")
    doubled = config.get("use_double_wide_mlp")
    inners = [inner * (2 if doubled and n >= own_caches else 1) for n in range(len(sliding))]
    m.key("feed_forward_length", _one_or_each(inners))
    for block in m.blocks():
        gemma2.map_norms(block, local.width, plus=0)
        _map_attention(block, heads[block.index], sliding[block.index], block.index < own_caches)
        map_gated(block, local.width, inners[block.index])
        block.put("layer_output_scale.weight", block.take("layer_scalar", (1,)))
        if per_layer:
            block.copy("inp_gate", "per_layer_input_gate", (per_layer, local.width))
            block.copy("proj", "per_layer_projection", (local.width, per_layer))
            block.copy("post_norm", "post_per_layer_input_norm", (local.width,))
        if experts:
            _map_experts(block, experts)


def _one_or_each(sizes: list[int]) -> Value:
    return u32(sizes if len(set(sizes)) > 1 else sizes[0])


def _map_heads(m: Mapper, local: Heads, sliding: list[bool]) -> list[Heads]:
    """The heads of each layer. llama.cpp knows one size for sliding layers and one for the others."""
    changes = {int(layer): change for layer, change in m.config.get("per_layer_config", {}).items()}
    wide = changes.get(len(sliding) - 1, {})
    alike = all(changes.get(n, {}) == ({} if slides else wide) for n, slides in enumerate(sliding))
    if not alike or wide.keys() - {"head_dim", "num_key_value_heads"}:
        m.config.refuse("per_layer_config", "llama.cpp can only give the full layers other heads, all alike")
    full = replace(
        local,
        size=whole_number("global_head_dim", wide.get("head_dim", local.size)),
        kv_count=whole_number("num_global_key_value_heads", wide.get("num_key_value_heads", local.kv_count)),
    )
    heads = [local if slides else full for slides in sliding]
    m.key("attention.head_count_kv", _one_or_each([each.kv_count for each in heads]))
    for name in ("attention.key_length", "attention.value_length"):
        m.key(name, u32(full.size))
        m.key(f"{name}_swa", u32(local.size))

    rope = read_rope(m, full.size, ("proportional", "default"), FULL)
    map_rope(m, rope)
    if rope.type == "default":  # llama.cpp needs the tensor in any case.
        m.put("rope_freqs.weight", computed([1.0] * (full.size // 2), "ones"))
    m.key("rope.dimension_count_swa", u32(local.size))
    m.key(
        "rope.freq_base_swa", f32(read_rope(m, local.size, ("default",), SLIDING).base), implied=f32(10000.0)
    )
    return heads


def _map_cache_sharing(m: Mapper, sliding: list[bool]) -> int:
    """Count the layers with K and V of their own. Later ones read the last such layer of their kind."""
    shared = m.config.size("num_kv_shared_layers", least=0)
    own = len(sliding) - shared
    if own < 2 or (shared and sliding[own - 2 : own] != [True, False]):
        m.config.refuse(
            "num_kv_shared_layers", "llama.cpp needs a sliding and then a full layer before those"
        )
    m.key("attention.shared_kv_layers", u32(shared), implied=u32(0))
    for n in range(own, len(sliding)):
        m.skip(rf"layers\.{n}\.self_attn\.(k_proj|v_proj|k_norm)\..*")  # Saved, but never used.
        m.spare_tensors.update(f"blk.{n}.attn_{name}.weight" for name in ("k", "v", "k_norm"))
    return own


def _map_attention(block: Block, heads: Heads, slides: bool, own_cache: bool) -> None:
    queries, keys = heads.count * heads.size, heads.kv_count * heads.size
    values_are_keys = block.model.config.get("attention_k_eq_v") and not slides
    block.copy("attn_q", "self_attn.q_proj", (queries, heads.width))
    block.copy("attn_q_norm", "self_attn.q_norm", (heads.size,))
    if own_cache:
        block.copy("attn_k", "self_attn.k_proj", (keys, heads.width))
        block.copy("attn_k_norm", "self_attn.k_norm", (heads.size,))
    if own_cache and not values_are_keys:
        block.copy("attn_v", "self_attn.v_proj", (keys, heads.width))
    block.copy("attn_output", "self_attn.o_proj", (heads.width, queries))


def _map_layer_embeddings(m: Mapper, width: int, layers: int) -> int:
    size = m.config.size("hidden_size_per_layer_input", 0, least=0)
    m.key("embedding_length_per_layer_input", u32(size))
    m.config.accept("vocab_size_per_layer_input")
    if size:
        rows = m.config.require("vocab_size_per_layer_input", m.config.size("vocab_size"))
        m.copy("per_layer_token_embd", "embed_tokens_per_layer", (rows, layers * size))
        m.copy("per_layer_model_proj", "per_layer_model_projection", (layers * size, width))
        m.copy("per_layer_proj_norm", "per_layer_projection_norm", (size,))
    return size


def _map_expert_sizes(m: Mapper) -> Experts | None:
    m.config.accept("num_experts", "top_k_experts", "moe_intermediate_size")
    if not m.config.get("enable_moe_block"):
        return None
    experts = map_expert_sizes(m, "num_experts", "moe_intermediate_size", "top_k_experts")
    m.key("expert_feed_forward_length", u32(experts.inner))
    return experts


def _map_experts(block: Block, experts: Experts) -> None:
    block.copy("ffn_gate_inp", "router.proj", (experts.count, experts.width))
    block.put("ffn_gate_inp.scale", block.take("router.scale", (experts.width,)))
    block.put("ffn_down_exps.scale", block.take("router.per_expert_scale", (experts.count,)))
    map_experts(block, experts, "experts")
    block.copy("pre_ffw_norm_2", "pre_feedforward_layernorm_2", (experts.width,))
    block.copy("post_ffw_norm_1", "post_feedforward_layernorm_1", (experts.width,))
    block.copy("post_ffw_norm_2", "post_feedforward_layernorm_2", (experts.width,))

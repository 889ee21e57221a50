"""Nemotron-H and Nemotron 3: a layer is Mamba-2, attention without RoPE, or a feed-forward one."""

from ...formats.header import f32, flag, u32
from ..checkpoint.lazy import Lazy, stacked
from ..mapping.attention import FULL, map_attention
from ..mapping.ends import Ends, begin_decoder, map_decoder_ends
from ..mapping.feed_forward import Experts, map_biased_router, map_sigmoid_routing
from ..mapping.mamba import Mamba, map_mamba, map_mamba_sizes
from ..mapping.mapper import Block, Mapper

MAMBA, DENSE, MIXTURE = "linear_attention", "mlp", "moe"
# These bear on training or on speed, or transformers does not apply them.
UNUSED_KEYS = (
    "chunk_size", "expand", "time_step_min", "time_step_max", "time_step_floor", "use_mamba_kernels",
    "rescale_prenorm_residual", "residual_in_fp32", "num_logits_to_keep", "mamba_ssm_cache_dtype",
    "rope_theta", "rope_parameters", "moe_shared_expert_overlap",
    "num_nextn_predict_layers", "mtp_layers_block_type",
)  # fmt: skip
OF_EXPERTS = (
    "n_routed_experts",
    "moe_intermediate_size",
    "moe_shared_expert_intermediate_size",
    "num_experts_per_tok",
)


def map_weights(m: Mapper) -> None:
    config = m.config
    kinds = m.layer_kinds = config.per_layer("layers_block_type", MAMBA, FULL, DENSE, MIXTURE)
    if DENSE in kinds and MIXTURE in kinds:
        config.refuse("layers_block_type", "llama.cpp takes dense layers or experts, not both")
    heads = begin_decoder(m, "nemotron_h_moe" if MIXTURE in kinds else "nemotron_h")
    config.accept(*UNUSED_KEYS, *OF_EXPERTS, "intermediate_size")
    config.require("mlp_hidden_act", "relu2")
    experts = _map_routing(m) if MIXTURE in kinds else None
    inner = experts.inner if experts else config.size("intermediate_size")
    m.key("attention.head_count_kv", u32([heads.kv_count * (kind == FULL) for kind in kinds]))
    m.key("feed_forward_length", u32([inner * (kind in (DENSE, MIXTURE)) for kind in kinds]))
    m.key("vocab_size", u32(config.size("vocab_size")))
    m.key("attention.layer_norm_epsilon", f32(config.number("layer_norm_epsilon")))
    m.key("rope.scaling.finetuned", flag(False))
    m.free_keys |= {
        f"{m.architecture}.{key}" for key in ("context_length", "rope.dimension_count", "rope.freq_base")
    }
    keys = ("mamba_num_heads", "mamba_head_dim", "n_groups", "ssm_state_size", "conv_kernel")
    mamba = Mamba._make([*map(config.size, keys), config.get("use_conv_bias")])
    map_mamba_sizes(m, mamba)
    embedding = "embedding.weight" if m.has("embedding.weight") else "embeddings.weight"
    map_decoder_ends(m, names=Ends(embedding, "norm_f", epsilon="layer_norm_epsilon"))
    m.skip(r"mtp\..*", "the layers that predict further tokens")
    for block in m.blocks():
        block.copy("attn_norm", "norm", (heads.width,))
        if kinds[block.index] == MAMBA:
            map_mamba(block, mamba, heads.width, "mixer")
        elif kinds[block.index] == FULL:
            map_attention(block, heads, source="mixer")
        elif experts:
            _map_experts(block, experts)
        else:
            _map_ungated(block, heads.width, inner, "mixer")


def _map_routing(m: Mapper) -> Experts:
    experts = map_sigmoid_routing(m)
    m.free_keys.add(f"{m.architecture}.expert_gating_func")
    m.key("expert_shared_count", u32(m.config.size("n_shared_experts")))
    m.key("expert_shared_feed_forward_length", u32(m.config.size("moe_shared_expert_intermediate_size")))
    m.key(
        "moe_latent_size", u32(latent) if (latent := m.config.size("moe_latent_size", 0, least=0)) else None
    )
    return experts


def _map_ungated(block: Block, width: int, inner: int, source: str, suffix: str = "") -> None:
    block.copy(f"ffn_up{suffix}", f"{source}.up_proj", (inner, width))
    block.copy(f"ffn_down{suffix}", f"{source}.down_proj", (width, inner))


def _map_experts(block: Block, experts: Experts) -> None:
    config = block.model.config
    map_biased_router(block, experts, "mixer.gate")
    latent = config.size("moe_latent_size", 0, least=0)
    if latent:
        block.copy("ffn_latent_down", "mixer.fc1_latent_proj", (latent, experts.width))
        block.copy("ffn_latent_up", "mixer.fc2_latent_proj", (experts.width, latent))
    shape = (experts.inner, latent or experts.width)

    def stack(name: str, shape: tuple[int, ...]) -> Lazy:
        if block.has(f"mixer.experts.{name}"):
            return block.take(f"mixer.experts.{name}", (experts.count, *shape))
        return stacked(experts.count, lambda n: block.take(f"mixer.experts.{n}.{name}.weight", shape))

    block.put("ffn_up_exps.weight", stack("up_proj", shape))
    block.put("ffn_down_exps.weight", stack("down_proj", shape[::-1]))
    _map_ungated(
        block,
        experts.width,
        config.size("moe_shared_expert_intermediate_size"),
        "mixer.shared_experts",
        "_shexp",
    )

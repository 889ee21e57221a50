"""Feed-forward layers: dense ones, and mixtures of experts."""

from dataclasses import dataclass

from gguf.constants import ExpertGatingFuncType

from ...formats.header import f32, flag, u32
from ...formats.mapped import IgnoredSetting, SettingName
from ..checkpoint.lazy import Lazy, stacked
from .mapper import Block, Mapper

MAX_EXPERTS = 1024
TANH_GELU = ("gelu_pytorch_tanh", "gelu_new", "gelu_fast", "gelu_accurate", "gelu_python_tanh")


@dataclass(frozen=True)
class Experts:
    """`width` is the model's, and `inner` one expert's."""

    count: int
    width: int
    inner: int


def require_tanh_gelu(m: Mapper, key: SettingName) -> None:
    if m.config.require(key, *TANH_GELU, "gelu") == "gelu":
        description = "llama.cpp computes GELU by its tanh approximation, and the source computes it exactly."
        m.ignored.append(IgnoredSetting(key, description, {key: TANH_GELU[0]}))


def map_gated(
    block: Block, width: int, inner: int, source: str = "mlp", suffix: str = "", bias: bool = False
) -> None:
    block.copy(f"ffn_gate{suffix}", f"{source}.gate_proj", (inner, width), bias)
    block.copy(f"ffn_up{suffix}", f"{source}.up_proj", (inner, width), bias)
    block.copy(f"ffn_down{suffix}", f"{source}.down_proj", (width, inner), bias)


def map_expert_sizes(
    m: Mapper, count_key: str, inner_key: str, used_key: str = "num_experts_per_tok"
) -> Experts:
    config = m.config
    experts = Experts(config.size(count_key), config.size("hidden_size"), config.size(inner_key))
    if experts.count > MAX_EXPERTS:
        config.refuse(count_key, f"llama.cpp takes at most {MAX_EXPERTS} experts")
    if config.size(used_key) > experts.count:
        config.refuse(used_key, f"there are only {experts.count} experts")
    m.key("expert_count", u32(experts.count))
    m.key("expert_used_count", u32(config.size(used_key)))
    return experts


def map_experts(
    block: Block,
    experts: Experts,
    source: str = "mlp.experts",
    names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
    inputs_first: bool | None = False,
) -> None:
    """From a module for each expert, as published, or from the fused tensors that transformers can save.

    Those may have their `inputs_first`. With None the shape tells, as it does in transformers.
    """
    count, width, inner = experts.count, experts.width, experts.inner

    def stack(name: str, shape: tuple[int, int]) -> Lazy:
        return stacked(count, lambda n: block.take(f"{source}.{n}.{name}.weight", shape))

    def fused_tensor(name: str, shape: tuple[int, int]) -> Lazy:
        name, turned = f"{source}.{name}", (count, *shape[::-1])
        if inputs_first or (inputs_first is None and block.stored_shape(name) != (count, *shape)):
            return block.take(name, turned).transposed()
        return block.take(name, (count, *shape))

    if any(block.has(f"{source}.0.{name}.weight") for name in names):
        gate, up, down = map(stack, names, ((inner, width), (inner, width), (width, inner)))
    else:
        fused = fused_tensor("gate_up_proj", (2 * inner, width))
        gate = fused.outputs(range(inner), "first half")
        up = fused.outputs(range(inner, 2 * inner), "second half")
        down = fused_tensor("down_proj", (width, inner))
    block.put("ffn_gate_exps.weight", gate)
    block.put("ffn_up_exps.weight", up)
    block.put("ffn_down_exps.weight", down)


def map_sigmoid_routing(m: Mapper) -> Experts:
    """DeepSeek's way: a bias steers the choice among groups of experts, but not their weights."""
    config = m.config
    config.require("scoring_func", "sigmoid")
    config.require("topk_method", "noaux_tc")
    config.require("moe_layer_freq", 1)
    experts = map_expert_sizes(m, "n_routed_experts", "moe_intermediate_size")
    groups = config.size("n_group", 1)
    used = config.size("topk_group", 1)
    if experts.count % groups or experts.count < 2 * groups or used > groups:
        config.refuse(
            "n_group", f"it must cut {experts.count} experts into at least {used} groups of two or more"
        )
    if used == groups:  # Choosing all groups is no choice, and llama.cpp aborts on it.
        groups = used = 1
    m.key("expert_group_count", u32(groups), implied=u32(1))
    m.key("expert_group_used_count", u32(used), implied=u32(1))
    m.key("expert_feed_forward_length", u32(experts.inner))
    m.key("expert_gating_func", u32(int(ExpertGatingFuncType.SIGMOID)))
    m.key("expert_weights_scale", f32(config.number("routed_scaling_factor")), implied=f32(1.0))
    m.key("expert_weights_norm", flag(bool(config.get("norm_topk_prob"))), implied=flag(False))
    return experts


def map_biased_router(block: Block, experts: Experts, source: str = "mlp.gate") -> None:
    block.copy("ffn_gate_inp", source, (experts.count, experts.width))
    block.put("exp_probs_b.bias", block.take(f"{source}.e_score_correction_bias", (experts.count,)))


def map_dense_layers(m: Mapper, key: str = "first_k_dense_replace") -> int:
    """How many layers come before those with experts."""
    config = m.config
    if config.get("mlp_layer_types"):
        config.accept(key)
        kinds = config.per_layer("mlp_layer_types", "dense", "sparse")
        if "dense" in kinds[(dense := kinds.count("dense")) :]:
            config.refuse("mlp_layer_types", "llama.cpp takes dense layers only at the start")
    else:
        dense = config.size(key, 0, least=0)
    m.key("leading_dense_block_count", u32(dense), implied=u32(0))
    return dense


def map_normed_sigmoid_routing(m: Mapper, scale_key: str) -> Experts:
    """DeepSeek's way without groups."""
    experts = map_expert_sizes(m, "num_experts", "moe_intermediate_size")
    m.key("expert_feed_forward_length", u32(experts.inner))
    m.key("expert_gating_func", u32(int(ExpertGatingFuncType.SIGMOID)))
    m.key("expert_weights_scale", f32(m.config.number(scale_key)), implied=f32(1.0))
    m.key("expert_weights_norm", flag(True))
    return experts

"""Feed-forward layers: dense ones, and mixtures of experts."""

from dataclasses import dataclass

from ...formats.header import u32
from ...formats.mapped import IgnoredSetting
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


def require_tanh_gelu(m: Mapper, key: str) -> None:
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
) -> None:
    """From a module for each expert, as published, or from the fused tensors that transformers can save."""
    count, width, inner = experts.count, experts.width, experts.inner

    def stack(name: str, shape: tuple[int, int]) -> Lazy:
        return stacked(count, lambda n: block.take(f"{source}.{n}.{name}.weight", shape))

    if any(block.has(f"{source}.0.{name}.weight") for name in names):
        gate, up, down = map(stack, names, ((inner, width), (inner, width), (width, inner)))
    else:
        fused = block.take(f"{source}.gate_up_proj", (count, 2 * inner, width))
        gate, up = (
            fused.outputs(range(inner), "first half"),
            fused.outputs(range(inner, 2 * inner), "second half"),
        )
        down = block.take(f"{source}.down_proj", (count, width, inner))
    block.put("ffn_gate_exps.weight", gate)
    block.put("ffn_up_exps.weight", up)
    block.put("ffn_down_exps.weight", down)

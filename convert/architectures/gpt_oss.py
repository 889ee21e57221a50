"""gpt-oss: attention sinks, alternating windows, and experts with biases, in MXFP4 or 16 bits."""

from ...formats.header import f32, u32
from ...formats.mapped import IgnoredSetting, SettingName
from ..checkpoint.lazy import Lazy
from ..mapping.attention import map_attention, map_window
from ..mapping.ends import begin_decoder, map_decoder_ends
from ..mapping.feed_forward import Experts, map_expert_sizes, map_experts
from ..mapping.mapper import Block, Mapper
from ..mapping.rope import map_rope, read_rope

RUNTIME_SWIGLU: dict[SettingName, float] = {"swiglu_alpha": 1.702, "swiglu_limit": 7.0}


def map_weights(m: Mapper) -> None:
    config = m.config
    heads = begin_decoder(m, "gpt-oss")
    config.require("attention_bias", True)
    config.accept("hidden_act", "experts_per_token")  # transformers reads neither.
    rope = read_rope(m, heads.size)
    map_rope(m, rope)
    m.key("rope.freq_base_swa", None, implied=f32(rope.base))
    map_window(m, config.size("sliding_window"), period=2)
    experts = map_expert_sizes(m, "num_local_experts", "intermediate_size")
    m.key("feed_forward_length", u32(experts.inner))
    m.key("expert_feed_forward_length", u32(experts.inner))
    for key, fixed in RUNTIME_SWIGLU.items():
        if config.number(key) != fixed:
            description = f"llama.cpp takes {key} as {fixed:g}, not {config.number(key):g}."
            m.ignored.append(IgnoredSetting(key, description, {key: fixed}))
    map_decoder_ends(m, head_needed=True)
    for block in m.blocks():
        block.copy("attn_norm", "input_layernorm", (heads.width,))
        block.copy("post_attention_norm", "post_attention_layernorm", (heads.width,))
        map_attention(block, heads, bias=True, output_bias=True)
        block.put("attn_sinks.weight", block.take("self_attn.sinks", (heads.count,)))
        block.copy("ffn_gate_inp", "mlp.router", (experts.count, heads.width), bias=True)
        _map_experts(block, experts)


def _map_experts(block: Block, experts: Experts) -> None:
    count, width, inner = experts.count, experts.width, experts.inner
    if block.has("mlp.experts.0.gate_proj.weight"):
        _map_single_experts(block, experts)
        return
    fused = _matrices(block, "mlp.experts.gate_up_proj", count, 2 * inner, width)
    fused_bias = block.take("mlp.experts.gate_up_proj_bias", (count, 2 * inner))
    for first, (name, label) in enumerate((("gate", "even outputs"), ("up", "odd outputs"))):
        order = range(first, 2 * inner, 2)
        block.put(f"ffn_{name}_exps.weight", fused.outputs(order, label))
        block.put(f"ffn_{name}_exps.bias", fused_bias.columns(order, label), fixed_type="F32")
    block.put("ffn_down_exps.weight", _matrices(block, "mlp.experts.down_proj", count, width, inner))
    block.put(
        "ffn_down_exps.bias", block.take("mlp.experts.down_proj_bias", (count, width)), fixed_type="F32"
    )


def _map_single_experts(block: Block, experts: Experts) -> None:
    """MLX takes the fused tensors apart."""
    map_experts(block, experts)
    for name, size in (("gate", experts.inner), ("up", experts.inner), ("down", experts.width)):
        biases = (block.take(f"mlp.experts.{n}.{name}_proj.bias", (size,)) for n in range(experts.count))
        block.put(f"ffn_{name}_exps.bias", Lazy.followed_by(*biases), fixed_type="F32")


def _matrices(block: Block, name: str, count: int, outputs: int, inputs: int) -> Lazy:
    """MXFP4 has a row for each output, as GGUF does. The 16-bit tensors have a row for each input."""
    if block.has(f"{name}_blocks"):
        return block.take(name, (count, outputs, inputs))
    return block.take(name, (count, inputs, outputs)).transposed()

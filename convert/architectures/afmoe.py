"""Arcee's Trinity: gated attention, norms before and after each part, and RoPE only in the sliding layers."""

from ...core.errors import SourceError
from ...formats.header import f32, u32
from ..checkpoint.config import refuse_setting
from ..mapping.attention import map_attention, map_head_norms, map_window
from ..mapping.ends import Ends, begin_decoder, map_embedding, own_head
from ..mapping.feed_forward import map_dense_layers, map_experts, map_gated, map_normed_sigmoid_routing
from ..mapping.mapper import Mapper
from ..mapping.rope import map_rope, read_rope

# llama.cpp leaves RoPE out in the last of so many layers, whichever ones slide.
PERIOD = 4


def map_weights(m: Mapper) -> None:
    config = m.config
    heads = begin_decoder(m, "afmoe")
    width, inner = heads.width, config.size("intermediate_size")
    config.require("hidden_act", "silu", "swish")
    config.require("attention_bias", False)
    config.accept("global_attn_every_n_layers")
    sliding = map_window(m, config.size("sliding_window"), PERIOD)
    if sliding != [(n + 1) % PERIOD != 0 for n in range(len(sliding))]:
        reason = f"llama.cpp takes full attention only in every {PERIOD}th layer"
        refuse_setting("layer_types", m.layer_kinds, reason, SourceError)
    map_rope(m, read_rope(m, heads.size))
    _map_ends(m, width)
    experts, shared = map_normed_sigmoid_routing(m, "route_scale"), config.size("num_shared_experts")
    dense = map_dense_layers(m, "num_dense_layers")
    m.key("feed_forward_length", u32(inner))
    m.key("expert_shared_count", u32(shared))
    for block in m.blocks():
        block.copy("attn_norm", "input_layernorm", (width,))
        map_attention(block, heads)
        map_head_norms(block, heads)
        block.copy("attn_gate", "self_attn.gate_proj", (heads.count * heads.size, width))
        block.copy("post_attention_norm", "post_attention_layernorm", (width,))
        block.copy("ffn_norm", "pre_mlp_layernorm", (width,))
        block.copy("post_ffw_norm", "post_mlp_layernorm", (width,))
        if block.index < dense:
            map_gated(block, width, inner)
            continue
        block.copy("ffn_gate_inp", "mlp.router.gate", (experts.count, width))
        block.put("exp_probs_b.bias", block.take("mlp.expert_bias", (experts.count,)))
        map_experts(block, experts)
        map_gated(block, width, shared * experts.inner, "mlp.shared_experts", "_shexp")


def _map_ends(m: Mapper, width: int) -> None:
    """llama.cpp always multiplies the embedding by the root of the width, and the source only with muP."""
    scale = 1 if m.config.get("mup_enabled") else width**-0.5
    embedding = map_embedding(m, Ends().embedding, scale)
    m.key("attention.layer_norm_rms_epsilon", f32(m.config.number("rms_norm_eps")))
    m.copy("output_norm", "norm", (width,))
    if head := own_head(m, Ends().embedding) or (None if scale == 1 else embedding):
        m.put("output.weight", head)

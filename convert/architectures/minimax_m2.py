"""MiniMax-M2: experts with a biased sigmoid router, and one norm over all heads of Q and of K."""

from gguf.constants import ExpertGatingFuncType

from ...formats.header import u32
from ..mapping.attention import map_attention
from ..mapping.ends import begin_decoder, map_decoder_ends
from ..mapping.feed_forward import map_expert_sizes, map_experts
from ..mapping.mapper import Mapper
from ..mapping.rope import map_rope, read_rope
from . import llama, olmo2


def map_weights(m: Mapper) -> None:
    config = m.config
    heads = begin_decoder(
        m,
        "minimax-m2",
    )
    config.require("hidden_act", "silu", "swish")
    # The published configs say what transformers always does.
    for key, value in (
        ("use_qk_norm", True),
        ("qk_norm_type", "per_layer"),
        ("use_routing_bias", True),
        ("scoring_func", "sigmoid"),
    ):
        config.require(key, value)
    config.accept("rotary_dim")
    map_rope(m, read_rope(m, heads.size, partial=True))
    map_decoder_ends(m, head_needed=True)
    experts = map_expert_sizes(m, "num_local_experts", "intermediate_size")
    m.key("feed_forward_length", u32(experts.inner))
    m.key("expert_feed_forward_length", u32(experts.inner))
    m.key("expert_gating_func", u32(int(ExpertGatingFuncType.SIGMOID)))
    for block in m.blocks():
        llama.map_norms(block, heads)
        map_attention(block, heads)
        olmo2.map_wide_norms(block, heads)
        mixture = "mlp" if block.has("mlp.gate.weight") else "block_sparse_moe"
        block.copy("ffn_gate_inp", f"{mixture}.gate", (experts.count, heads.width))
        block.put("exp_probs_b.bias", block.take(f"{mixture}.e_score_correction_bias", (experts.count,)))
        map_experts(block, experts, f"{mixture}.experts", ("w1", "w3", "w2"))

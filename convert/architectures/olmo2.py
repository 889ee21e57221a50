"""OLMo 2: norms after attention and the feed-forward layer, and one over all heads of Q and of K."""

from ...formats.header import u32
from ..mapping.attention import Heads, map_attention
from ..mapping.ends import begin_decoder, map_decoder_ends
from ..mapping.feed_forward import map_gated
from ..mapping.mapper import Block, Mapper
from ..mapping.rope import map_rope, read_rope


def map_weights(m: Mapper, layer_type: str | None = None) -> Heads:
    heads = begin_decoder(m, "olmo2", own_head_size=False)
    m.config.require("hidden_act", "silu", "swish")
    m.config.require("attention_bias", False)
    m.key("feed_forward_length", u32(inner := m.config.size("intermediate_size")))
    map_rope(m, read_rope(m, heads.size, layer_type=layer_type))
    map_decoder_ends(m, head_needed=True)
    for block in m.blocks():
        map_attention(block, heads)
        map_wide_norms(block, heads)
        block.copy("post_attention_norm", "post_attention_layernorm", (heads.width,))
        map_gated(block, heads.width, inner)
        block.copy("post_ffw_norm", "post_feedforward_layernorm", (heads.width,))
    return heads


def map_wide_norms(block: Block, heads: Heads) -> None:
    block.copy("attn_q_norm", "self_attn.q_norm", (heads.count * heads.size,))
    block.copy("attn_k_norm", "self_attn.k_norm", (heads.kv_count * heads.size,))

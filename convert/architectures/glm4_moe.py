"""GLM-4.5 and its successors: DeepSeek's experts, with plain attention that rotates half of each head."""

from ..mapping.attention import map_attention, map_head_norms
from ..mapping.ends import begin_decoder, map_decoder_ends
from ..mapping.mapper import Mapper
from ..mapping.prediction import blocks_with_prediction_layers
from ..mapping.rope import map_rope, read_rope
from . import deepseek_v3


def map_weights(m: Mapper) -> None:
    config = m.config
    heads = begin_decoder(m, "glm4moe")
    config.require("hidden_act", "silu", "swish")
    map_rope(m, read_rope(m, heads.size, partial=True))
    map_decoder_ends(m)
    map_feed_forward = deepseek_v3.feed_forward_mapping(m)
    for block in blocks_with_prediction_layers(m):
        block.copy("attn_norm", "input_layernorm", (heads.width,))
        block.copy("post_attention_norm", "post_attention_layernorm", (heads.width,))
        map_attention(block, heads, bias=config.get("attention_bias"))
        if config.get("use_qk_norm"):
            map_head_norms(block, heads)
        map_feed_forward(block)

"""EXAONE 4: norms after each part. Beside sliding layers, full ones have no RoPE."""

from ...core.errors import SourceError
from ...formats.header import u32
from ..checkpoint.config import refuse_setting
from ..mapping.attention import map_attention, map_head_norms, map_window
from ..mapping.ends import begin_decoder, map_decoder_ends
from ..mapping.feed_forward import map_gated
from ..mapping.mapper import Mapper
from ..mapping.rope import WITH_DIVISORS, map_rope, read_rope

# llama.cpp tells by this depth alone whether a model has sliding layers.
SLIDING_DEPTH = 64


def map_weights(m: Mapper) -> None:
    config = m.config
    heads = begin_decoder(m, "exaone4", own_head_size=False)
    config.require("hidden_act", "silu", "swish")
    config.accept("sliding_window_pattern", "layer_types")
    window = config.get("sliding_window")
    if bool(window) != (config.size("num_hidden_layers") == SLIDING_DEPTH):
        reason = f"llama.cpp gives EXAONE 4 a window if it has {SLIDING_DEPTH} layers, and none otherwise"
        refuse_setting("sliding_window", window, reason, SourceError)
    if window:
        map_window(m, config.size("sliding_window"), period=4)
    m.key("feed_forward_length", u32(inner := config.size("intermediate_size")))
    map_rope(m, read_rope(m, heads.size, WITH_DIVISORS), takes_divisors=True)
    map_decoder_ends(m)
    m.skip(r"mtp\..*", "the layers that predict further tokens")
    for block in m.blocks():
        map_attention(block, heads)
        map_head_norms(block, heads)
        block.copy("post_attention_norm", "post_attention_layernorm", (heads.width,))
        map_gated(block, heads.width, inner)
        block.copy("post_ffw_norm", "post_feedforward_layernorm", (heads.width,))

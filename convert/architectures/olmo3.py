"""OLMo 3: OLMo 2 with sliding layers, in which RoPE is never scaled."""

from ..mapping.attention import FULL, SLIDING, map_window
from ..mapping.mapper import Mapper
from ..mapping.rope import read_rope
from . import olmo2


def map_weights(m: Mapper) -> None:
    heads = olmo2.map_weights(m, FULL)
    map_window(m, m.config.size("sliding_window"), period=4)
    if read_rope(m, heads.size, ("default",), SLIDING).base != read_rope(m, heads.size, layer_type=FULL).base:
        m.config.refuse("rope_parameters", "llama.cpp has one base for both kinds of layer")

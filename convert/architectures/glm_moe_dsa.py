"""GLM-5: DeepSeek-V3.2 whose layers may share an indexer's choice."""

from ...formats.header import flag
from ..mapping.mapper import Mapper
from . import deepseek_v32


def map_weights(m: Mapper) -> None:
    deepseek_v32.map_weights(m, "glm-dsa")
    m.config.require("indexer_rope_interleave", True)
    own = [kind == "full" for kind in m.layer_kinds]
    m.key("attention.indexer.types", flag(own), implied=flag([True] * len(own)))

"""GLM-4.7-Flash, which computes as DeepSeek-V3 does."""

from ..mapping.mapper import Mapper
from . import deepseek_v3


def map_weights(m: Mapper) -> None:
    deepseek_v3.map_weights(m)

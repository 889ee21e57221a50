"""Granite: Llama with four multipliers."""

from ...formats.header import f32, flag
from ..mapping.mapper import Mapper
from . import llama


def map_weights(m: Mapper) -> None:
    llama.map_weights(m, "granite")
    map_multipliers(m)
    m.key("rope.scaling.finetuned", None, implied=flag(True))  # Here it switches RoPE on.


def map_multipliers(m: Mapper) -> None:
    config = m.config
    m.key("embedding_scale", f32(config.number("embedding_multiplier")), implied=f32(1.0))
    m.key("residual_scale", f32(config.number("residual_multiplier")), implied=f32(1.0))
    m.key("attention.scale", f32(config.number("attention_multiplier")))
    m.key("logit_scale", f32(config.number("logits_scaling")))

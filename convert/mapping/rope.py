"""Rotary position embeddings and their scalings, from transformers' `rope_parameters`.

llama.cpp has keys for linear scaling and for YaRN with its usual constants. Some architectures also take a
tensor that divides each frequency, which can express any scaling that does not depend on the input.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...formats.header import f32, i32, string, u32
from ...formats.mapped import IgnoredSetting
from ..checkpoint.config import LARGEST_CONTEXT, positive_number, refuse_setting, whole_number
from ..checkpoint.lazy import Array, computed
from .mapper import Mapper

ORIGINAL = "original_max_position_embeddings"
RUNTIME_YARN = {"beta_fast": 32.0, "beta_slow": 1.0, "truncate": True}
# In these architectures llama.cpp takes the first two from the file.
READING_BETAS = ("laguna",)
# A divisor that stops a frequency from turning at all.
STILL = 1e30
SECTION_KEYS = ("mrope_section", "mrope_interleaved")

COMMON_KEYS = {"rope_type", "type", "rope_theta", "partial_rotary_factor", "factor", ORIGINAL, "finetuned"}
OWN_KEYS = {
    "yarn": {*RUNTIME_YARN, "attention_factor", "mscale", "mscale_all_dim"},
    "llama3": {"low_freq_factor", "high_freq_factor"},
    "longrope": {"short_factor", "long_factor", "attention_factor"},
}
BY_KEYS = ("default", "linear", "dynamic", "yarn")
WITH_DIVISORS = (*BY_KEYS, "llama3", "longrope", "proportional")


@dataclass(frozen=True)
class Rope:
    """`size` counts the elements of a head that rotate. Some configs have one for each `layer_type`."""

    parameters: dict[str, Any]
    size: int
    layer_type: str | None = None

    @property
    def type(self) -> str:
        return str(self.parameters.get("rope_type", "default"))

    @property
    def base(self) -> float:
        return self.number("rope_theta")

    @property
    def original_context(self) -> int:
        return whole_number(ORIGINAL, self.parameters.get(ORIGINAL), least=2)

    def number(self, key: str, default: float | None = None) -> float:
        value = self.parameters.get(key)
        return positive_number(f"RoPE's {key}", default if value is None else value)


def read_rope(
    m: Mapper,
    head_size: int,
    types: Collection[str] = BY_KEYS,
    layer_type: str | None = None,
    partial: bool = False,
    also: Collection[str] = (),
) -> Rope:
    """`partial`: llama.cpp can rotate a part of each head. `also` are parameters that the caller handles."""
    m.config.accept("partial_rotary_factor", ORIGINAL)
    parameters = m.config.get("rope_parameters", {})
    parameters = parameters.get(layer_type) if layer_type else parameters
    if not isinstance(parameters, dict):
        m.config.refuse("rope_parameters", f"it needs a table for {layer_type}")
    rope = Rope(parameters, head_size)
    if rope.type not in types:
        refuse_setting("rope_type", rope.type, f"for {m.config.type} ggufpress knows only {', '.join(types)}")
    for key in sorted(parameters.keys() - COMMON_KEYS - OWN_KEYS.get(rope.type, set()) - set(also)):
        refuse_setting(
            f"RoPE's {key:.80}", parameters[key], f"ggufpress does not understand it for {rope.type}"
        )
    share = rope.number("partial_rotary_factor", 1.0)
    if share > 1 or (share < 1 and not partial and rope.type != "proportional"):
        refuse_setting("partial_rotary_factor", share, "llama.cpp rotates whole heads in this architecture")
    size = head_size if rope.type == "proportional" else int(head_size * share)
    if size % 2 or not size:
        refuse_setting("head_dim", head_size, f"RoPE needs an even number of elements, not {size}")
    if rope.base <= 1:
        refuse_setting("rope_theta", rope.base, "it must be above 1")
    return Rope(parameters, size, layer_type)


def map_rope(m: Mapper, rope: Rope, takes_divisors: bool = False) -> None:
    m.key("rope.dimension_count", u32(rope.size))
    m.key("rope.freq_base", f32(rope.base))
    if rope.type == "linear":
        m.key("rope.scaling.type", string("linear"))
        m.key("rope.scaling.factor", f32(rope.number("factor")))
    elif rope.type == "dynamic":
        _dynamic(m, rope)
    elif rope.type == "yarn":
        _yarn(m, rope, takes_divisors)
    elif rope.type == "longrope":
        _longrope(m, rope)
    elif rope.type == "llama3":
        _put_divisors(m, rope, _llama3_divisors(rope))
    elif rope.type == "proportional":
        turning = int(rope.number("partial_rotary_factor", 1.0) * rope.size // 2)
        _put_divisors(
            m, rope, np.where(np.arange(rope.size // 2) < turning, rope.number("factor", 1.0), STILL)
        )


def map_sections(m: Mapper, rope: Rope, usual: Sequence[int], *, interleaved: bool) -> None:
    """For models that give time, height and width each a part of the frequencies."""
    sections = rope.parameters.get("mrope_section", list(usual))
    if not isinstance(sections, list) or len(sections) != len(usual):
        refuse_setting("mrope_section", sections, "it must list three numbers")
    sections = [whole_number("mrope_section", count, least=0) for count in sections]
    if interleaved:
        # Text has the same position in all three. But ggml deals the frequencies to them in turn, and leaves
        # unturned those for which a section is too short, so the sections must be even.
        total = max(len(sections), sum(sections))
        sections = [(total + 2) // 3, (total + 1) // 3, total // 3]
    m.key("rope.dimension_sections", i32([*sections, 0]))


def yarn_factor(m: Mapper, rope: Rope) -> float:
    return rope.number("factor", m.config.size("max_position_embeddings") / rope.original_context)


def yarn_gain(factor: float, weight: float = 1.0) -> float:
    return 1.0 + 0.1 * weight * math.log(factor) if factor > 1 else 1.0


def yarn_amplitude(rope: Rope, factor: float) -> float:
    """What transformers multiplies the rotated elements by."""
    usual = yarn_gain(factor)
    if rope.parameters.get("mscale") and rope.parameters.get("mscale_all_dim"):
        usual = yarn_gain(factor, rope.number("mscale")) / yarn_gain(factor, rope.number("mscale_all_dim"))
    return rope.number("attention_factor", usual)


def stretched_context(parameters: Mapping[str, Any], context: int) -> int:
    """People paste a YaRN block into a config, and leave max_position_embeddings as it was."""
    factor = parameters.get("factor")
    original = parameters.get(ORIGINAL) or context
    if parameters.get("rope_type") != "yarn" or not isinstance(factor, int | float):
        return context
    return max(context, int(min(factor * original, LARGEST_CONTEXT)))


def _map_yarn_context(m: Mapper, rope: Rope) -> None:
    m.key("context_length", u32(stretched_context(rope.parameters, m.config.size("max_position_embeddings"))))


def map_yarn_frequencies(m: Mapper, rope: Rope) -> None:
    _map_yarn_context(m, rope)
    m.key("rope.scaling.type", string("yarn"))
    m.key("rope.scaling.factor", f32(yarn_factor(m, rope)))
    m.key("rope.scaling.original_context_length", u32(rope.original_context))
    fixed = dict(RUNTIME_YARN)
    for key in ("beta_fast", "beta_slow") if m.architecture in READING_BETAS else ():
        m.key(f"rope.scaling.yarn_{key}", f32(rope.number(key, fixed.pop(key))))
    if _yarn_ramp(rope, rope.parameters) != _yarn_ramp(rope, rope.parameters | fixed):
        differing = [key for key, value in fixed.items() if rope.parameters.get(key) not in (None, value)]
        changes = ", ".join(f"{key} as {RUNTIME_YARN[key]}, not {rope.parameters[key]}" for key in differing)
        as_run = rope.parameters | fixed
        if rope.layer_type:
            as_run = m.config.get("rope_parameters") | {rope.layer_type: as_run}
        runtime_values = {"rope_parameters": as_run}
        m.ignored.append(IgnoredSetting("yarn", f"llama.cpp takes YaRN's {changes}.", runtime_values))


def _yarn(m: Mapper, rope: Rope, takes_divisors: bool) -> None:
    factor = yarn_factor(m, rope)
    amplitude = yarn_amplitude(rope, factor)
    low, high = _yarn_ramp(rope, rope.parameters)
    if takes_divisors and (low, high) != _yarn_ramp(rope, RUNTIME_YARN):
        _map_yarn_context(m, rope)
        stretched = np.clip((np.arange(rope.size // 2) - low) / (high - low or 0.001), 0, 1)
        _put_divisors(m, rope, 1 / (stretched / factor + 1 - stretched))
    else:
        map_yarn_frequencies(m, rope)
        amplitude /= yarn_gain(factor)  # llama.cpp applies this much by itself.
    if amplitude != 1:
        m.key("rope.scaling.attn_factor", f32(amplitude))


def _yarn_ramp(rope: Rope, constants: dict[str, Any]) -> tuple[float, float]:
    """Frequencies before the first index stay as they are, and those after the second are fully stretched."""
    low, high = (
        rope.size / 2 * math.log(rope.original_context / (2 * math.pi * turns), rope.base)
        for turns in (
            positive_number(key, constants.get(key) or RUNTIME_YARN[key])
            for key in ("beta_fast", "beta_slow")
        )
    )
    if constants.get("truncate", True):
        low = math.floor(low)
        high = math.ceil(high)
    return max(low, 0), min(high, rope.size - 1)


def _llama3_divisors(rope: Rope) -> Array:
    low = rope.number("low_freq_factor")
    high = rope.number("high_freq_factor")
    turns = rope.original_context / (2 * math.pi) / rope.base ** (np.arange(0, rope.size, 2) / rope.size)
    kept = np.clip((turns - low) / (high - low), 0, 1) if high > low else (turns >= low).astype(float)
    return 1 / ((1 - kept) / rope.number("factor") + kept)


def _dynamic(m: Mapper, rope: Rope) -> None:
    length = m.config.size("max_position_embeddings")
    m.ignored.append(
        IgnoredSetting(
            "dynamic_rope",
            f"llama.cpp does not stretch RoPE when the input grows past {length:,} tokens.",
            {"rope_parameters": rope.parameters | {"rope_type": "default"}},
            agrees_up_to=length,
        )
    )


def _longrope(m: Mapper, rope: Rope) -> None:
    original = rope.original_context
    factor = rope.number("factor", m.config.size("max_position_embeddings") / original)
    usual = math.sqrt(1 + math.log(factor, original)) if factor > 1 else 1.0
    m.key("rope.scaling.type", string("longrope"))
    m.key("rope.scaling.original_context_length", u32(original))
    m.key("rope.scaling.attn_factor", f32(rope.number("attention_factor", usual)))
    for length in ("long", "short"):
        key = f"{length}_factor"
        divisors = rope.parameters.get(key)
        if not isinstance(divisors, list) or len(divisors) != rope.size // 2:
            refuse_setting(key, divisors, f"it must list {rope.size // 2} numbers")
        m.put(
            f"rope_factors_{length}.weight",
            computed([positive_number(key, n) for n in divisors], str(divisors)),
        )
    if rope.parameters["long_factor"] != rope.parameters["short_factor"]:
        m.ignored.append(
            IgnoredSetting(
                "longrope",
                f"With a context above {original:,} tokens, llama.cpp uses LongRoPE's long factors "
                "even for inputs shorter than that.",
                {"rope_parameters": rope.parameters | {"short_factor": rope.parameters["long_factor"]}},
                above_context=original,
            )
        )


def _put_divisors(m: Mapper, rope: Rope, divisors: Array) -> None:
    m.put("rope_freqs.weight", computed(divisors, f"RoPE with {dict(sorted(rope.parameters.items()))}"))

"""The header keys from which llama.cpp's programs take their sampling defaults."""

from collections.abc import Mapping

from .header import Value, f32, i32

SAMPLING_PREFIX = "general.sampling."
WHOLE_SETTINGS = ("top_k", "penalty_last_n", "mirostat")
SHARES = ("top_p", "min_p", "xtc_probability", "xtc_threshold")
SETTINGS = ("temp", "penalty_repeat", "mirostat_tau", "mirostat_eta", *SHARES, *WHOLE_SETTINGS)
LARGEST_SETTING = 2**31 - 1


def sampling_value(setting: str, number: float) -> Value:
    return i32(int(number)) if setting in WHOLE_SETTINGS else f32(number)


def sampling_keys(metadata: Mapping[str, str | float]) -> dict[str, Value]:
    """Those among a recipe's `[metadata]`."""
    return {
        key: sampling_value(key.removeprefix(SAMPLING_PREFIX), float(value))
        for key, value in sorted(metadata.items())
        if key.startswith(SAMPLING_PREFIX)
    }

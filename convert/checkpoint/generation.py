"""The source's defaults for generation, as the header keys that llama.cpp's programs take theirs from."""

from ...core.documents import read_json
from ...core.errors import SourceError
from ...core.source import SourceFiles
from ...formats.header import Value, i32
from ...formats.sampling import LARGEST_SETTING, SAMPLING_PREFIX, sampling_value

GENERATION_CONFIG = "generation_config.json"
SUPPRESSED = "tokenizer.ggml.suppress_tokens"
SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


def sampling_defaults(files: SourceFiles) -> dict[str, Value]:
    config = read_json(files, GENERATION_CONFIG)
    keys = {}
    for name, key in SAMPLING.items():
        value = config.get(name)
        if value is None:
            continue
        if not isinstance(value, int | float) or not abs(value) <= LARGEST_SETTING:
            raise SourceError(
                f"generation_config.json: {name} is {value!r}.", "Make it a number, or remove it."
            )
        keys[SAMPLING_PREFIX + key] = sampling_value(key, value)
    return keys


def generation_keys(files: SourceFiles) -> dict[str, Value]:
    """The sampling defaults, and the tokens that must never be drawn."""
    keys = sampling_defaults(files)
    suppressed = read_json(files, GENERATION_CONFIG).get("suppress_tokens")
    if not suppressed:
        return keys
    if not isinstance(suppressed, list) or not all(type(n) is int and 0 <= n < 2**31 for n in suppressed):
        raise SourceError(
            f"generation_config.json: suppress_tokens is {suppressed!r:.80}.",
            "Make it a list of token ids, or remove it.",
        )
    return keys | {SUPPRESSED: i32(suppressed)}

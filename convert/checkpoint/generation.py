"""The source's defaults for generation, as the header keys that llama.cpp's programs take theirs from."""

from ...core.documents import read_json
from ...core.errors import SourceError
from ...core.source import SourceFiles
from ...formats.header import Value, f32, i32

GENERATION_CONFIG = "generation_config.json"
SAMPLING_PREFIX = "general.sampling."
SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
LARGEST_SETTING = 2**31 - 1


def sampling_defaults(files: SourceFiles) -> dict[str, Value]:
    config, keys = read_json(files, GENERATION_CONFIG), {}
    for name, key in SAMPLING.items():
        if (value := config.get(name)) is None:
            continue
        if not isinstance(value, int | float) or not abs(value) <= LARGEST_SETTING:
            raise SourceError(
                f"generation_config.json: {name} is {value!r}.", "Make it a number, or remove it."
            )
        keys[SAMPLING_PREFIX + key] = i32(int(value)) if name == "top_k" else f32(value)
    return keys

"""The source's defaults for generation, as the header keys that llama.cpp's programs take theirs from."""

from ...core.documents import read_json
from ...core.errors import SourceError
from ...core.source import SourceFiles
from ...formats.header import Value
from ...formats.sampling import LARGEST_SETTING, SAMPLING_PREFIX, sampling_value

GENERATION_CONFIG = "generation_config.json"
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

"""The format of `llama-quantize --tensor-type-file`: words such as `pattern=type`."""

import re
from collections.abc import Mapping


def encode_tensor_types(types: Mapping[str, str]) -> bytes:
    return "".join(f"^{re.escape(name)}$={tensor_type}\n" for name, tensor_type in types.items()).encode()


def parse_tensor_types(text: str) -> dict[str, str]:
    """As there, the first entry for a pattern wins. A word of another form is a `ValueError`."""
    types: dict[str, str] = {}
    for word in text.split():
        pattern, _, tensor_type = word.partition("=")
        if not pattern or not tensor_type:
            raise ValueError(f"{word!r:.80} is not of the form pattern=type")
        types.setdefault(pattern, tensor_type)
    return types

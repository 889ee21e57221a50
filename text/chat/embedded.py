"""Chat templates as a GGUF header holds them."""

import json
import re
from collections.abc import Collection, Mapping

from ...formats.header import Header, Metadata, string
from ...formats.vocab import RERANK_TEMPLATE, TEMPLATE
from .render import DEFAULT

NAMES_KEY = "tokenizer.chat_templates"
# The only special tokens that llama.cpp gives a template. It gives them even where the source has none.
GIVEN_TOKENS = ("bos_token", "eos_token")


def stored_name(name: str) -> str:
    """A template's name as it can stand in a key."""
    return re.sub("[^A-Za-z0-9]", "_", name)


def template_keys(templates: Mapping[str, str]) -> Metadata:
    keys = {
        TEMPLATE if name == DEFAULT else f"{TEMPLATE}.{stored_name(name)}": string(text)
        for name, text in sorted(templates.items())
    }
    names = sorted(map(stored_name, templates.keys() - {DEFAULT}))
    return keys | ({NAMES_KEY: string(names)} if names else {})


def embedded_templates(header: Header) -> dict[str, str]:
    return {
        key.removeprefix(TEMPLATE).removeprefix(".") or DEFAULT: value.data
        for key, value in header.metadata.items()
        if (key == TEMPLATE or key.startswith(f"{TEMPLATE}."))
        and isinstance(value.data, str)
        and key != RERANK_TEMPLATE
    }


def unsupplied_tokens(inputs: Collection[str], special_tokens: Mapping[str, str]) -> dict[str, str]:
    """The variables among `inputs` that llama.cpp would not set as transformers does, with their values."""
    return {
        name: special_tokens.get(name, "")
        for name in sorted(inputs)
        if (name in special_tokens) != (name in GIVEN_TOKENS)
    }


def with_variables(template: str, variables: Mapping[str, str]) -> str:
    """Jinja drops the line end after each statement, so the output does not change."""
    lines = (
        f"{{% set {name} = {json.dumps(text, ensure_ascii=False)} %}}\n" for name, text in variables.items()
    )
    return "".join(lines) + template

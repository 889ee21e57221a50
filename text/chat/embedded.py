"""Chat templates as a GGUF header holds them, and as llama.cpp uses them."""

import json
from collections.abc import Collection, Mapping

from ...formats.header import Header, Metadata, string
from .render import DEFAULT

TEMPLATE_KEY = "tokenizer.chat_template"
NAMES_KEY = "tokenizer.chat_templates"
# The only special tokens that llama.cpp gives a template. It gives them even where the source has none.
GIVEN_TOKENS = ("bos_token", "eos_token")


def template_keys(templates: Mapping[str, str]) -> Metadata:
    keys = {
        TEMPLATE_KEY if name == DEFAULT else f"{TEMPLATE_KEY}.{name}": string(text)
        for name, text in sorted(templates.items())
    }
    names = sorted(templates.keys() - {DEFAULT})
    return keys | ({NAMES_KEY: string(names)} if names else {})


def embedded_templates(header: Header) -> dict[str, str]:
    return {
        key.removeprefix(TEMPLATE_KEY).removeprefix(".") or DEFAULT: value.data
        for key, value in header.metadata.items()
        if (key == TEMPLATE_KEY or key.startswith(f"{TEMPLATE_KEY}.")) and isinstance(value.data, str)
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


def without_framing(text: str, bos: str, eos: str) -> str:
    """llama.cpp takes the tokens that its tokenizer will add off a rendered chat. Each may be empty."""
    return text.removeprefix(bos).removesuffix(eos)

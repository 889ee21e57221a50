"""The templates of the card, the report page and the plot. Every value put into them is escaped."""

import re
import shlex
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from ..core.sizes import human_size
from ..core.visible import visible

# An underscore inside a word is no markup, and quant names are full of them.
MARKDOWN_SIGNS = re.compile(r"[\\`*\[\]|#~$]|(?<![^\W_])_|_(?![^\W_])")
ENTITIES = str.maketrans({"<": "&lt;", ">": "&gt;", "&": "&amp;"})


class Markdown(str):
    """Text that is meant as Markdown, and so is not escaped."""


def markdown_text(value: object) -> str:
    if isinstance(value, Markdown):
        return value
    return MARKDOWN_SIGNS.sub(r"\\\g<0>", visible(str(value))).translate(ENTITIES)


def shell_word(text: str) -> Markdown:
    """One argument of a command in a code block."""
    return Markdown(shlex.quote(visible(text)))


def code_block(text: str) -> Markdown:
    """With a fence that the text cannot close."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    lines = visible(text, keep="\n").removesuffix("\n")
    return Markdown(f"{fence}text\n{lines}\n{fence}")


def render_blocks(template: str, **values: Any) -> dict[str, str]:
    """Each block of a Markdown template by its name, in their order."""
    loaded = _environment(True).get_template(template)
    return {name: "".join(block(loaded.new_context(values))).strip() for name, block in loaded.blocks.items()}


def render(template: str, **values: Any) -> str:
    return _environment(template.endswith(".md.jinja")).get_template(template).render(values)


@cache
def _environment(is_markdown: bool) -> Environment:
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=not is_markdown,
        finalize=markdown_text if is_markdown else None,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {
        "size": human_size,
        "thousands": "{:,}".format,
        "visible": visible,
        "shell": shell_word,
        "markdown": Markdown,
        "code_block": code_block,
    }
    return environment

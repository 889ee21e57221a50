"""A publisher's own Jinja layout of the card, and the placeholders that it shares with `card.text`."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from jinja2 import StrictUndefined, TemplateError
from jinja2.meta import find_undeclared_variables
from jinja2.sandbox import SandboxedEnvironment

from ..core.errors import UsageError
from ..core.visible import visible
from .card_files import QuantRow
from .pages import Markdown, markdown_text

PLACEHOLDERS = ("name", "source", "commit", "repo", "license", "suggested")
PLACEHOLDER = rf"(?<![{{$])\{{(?P<name>{'|'.join(PLACEHOLDERS)})\}}"
# A fenced block, or a span within one paragraph.
CODE = (
    r"(?ms)(?P<code>^ {0,3}(?P<fence>`{3,}(?=[^`\n]*$)|~{3,}).*?(^ {0,3}(?P=fence)|\Z)"
    r"|(?<![`\\])(?P<ticks>`+)(?!`)((?!\n\s*\n).)+?(?<!`)(?P=ticks)(?!`))"
)
SECTIONS = ("title", "notices", "intro", "text", "files", "run", "prompt_format", "details", "checks")
# No layout can hide what was waived, or what differs from the source.
REQUIRED = ("notices", "checks")


class Layout:
    def __init__(self, text: str, name: str) -> None:
        self._name = name
        environment = SandboxedEnvironment(
            finalize=markdown_text, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
        )
        with self._explained():
            self._template = environment.from_string(text)
            used = find_undeclared_variables(environment.parse(text))
            unknown = sorted(used - {*PLACEHOLDERS, *SECTIONS, "quants"})
            if unknown:
                raise TemplateError(f"{unknown[0]} is undefined")
        example = QuantRow("Q8_0", "a.gguf", 1, "1 GB", "2 GB", "8.50", "0.001", "Nearly exact", "100% Q8_0")
        self.render(dict.fromkeys(PLACEHOLDERS, "a"), dict.fromkeys(SECTIONS, ""), [example])

    def render(
        self, values: Mapping[str, str], sections: Mapping[str, str], quants: Sequence[QuantRow]
    ) -> str:
        marked = {name: Markdown(text) for name, text in sections.items()}
        with self._explained():
            body = self._template.render(**values, **marked, quants=quants)
        return "\n\n".join(
            [body.strip(), *(sections[name] for name in REQUIRED if sections[name] not in body)]
        )

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (TemplateError, TypeError, ValueError, ArithmeticError) as error:
            raise UsageError(
                f"The card's layout {self._name} does not work: {str(error).rstrip('.')}.",
                f"It can use {', '.join([*PLACEHOLDERS, *SECTIONS])} and quants.",
            ) from None


def with_placeholders(text: str, values: Mapping[str, str]) -> str:
    """Any other braces stay, since a card may well show a template."""

    def filled(found: re.Match[str]) -> str:
        if found["code"]:  # A backslash would show there, and only a backtick could end it.
            return re.sub(
                PLACEHOLDER, lambda inner: visible(values[inner["name"]]).replace("`", "'"), found[0]
            )
        return markdown_text(values[found["name"]])

    return re.sub(f"{CODE}|{PLACEHOLDER}", filled, text)

"""A source's chat templates, from all the places where transformers has kept them."""

from typing import Any

from ..core.documents import read_json, read_text
from ..core.errors import SourceError
from ..core.source import SourceFiles
from .settings import CONFIG, Settings
from .tokenizer_files import TEMPLATE_FOLDER

DEFAULT = "default"


def read_templates(files: SourceFiles, settings: Settings) -> tuple[dict[str, str], list[str]]:
    """The templates by name, and a sentence for each stale copy that lost."""
    found = [
        *_from_files(files),
        *_from_field(settings.config.get("chat_template"), CONFIG),
        *_from_field(read_json(files, "chat_template.json").get("chat_template"), "chat_template.json"),
    ]
    templates: dict[str, str] = {}
    origins, disagreements = {}, []
    for name, origin, template in found:
        if name not in templates:
            templates[name], origins[name] = template, origin
        elif template.strip() != templates[name].strip():
            disagreements.append(
                f"{origins[name]} and {origin} hold different chat templates; {origins[name]} wins."
            )
    return dict(sorted(templates.items())), disagreements


def _from_files(files: SourceFiles) -> list[tuple[str, str, str]]:
    paths = {DEFAULT: "chat_template.jinja"} if "chat_template.jinja" in files.sizes else {}
    for path in files.sizes:
        if path.startswith(TEMPLATE_FOLDER) and path.endswith(".jinja"):
            paths.setdefault(path.removeprefix(TEMPLATE_FOLDER).removesuffix(".jinja"), path)
    # transformers reads these in text mode, which turns CRLF into LF.
    return [(name, path, read_text(files, path).replace("\r\n", "\n")) for name, path in paths.items()]


def _from_field(field: object, origin: str) -> list[tuple[str, str, str]]:
    if not field:
        return []
    if isinstance(field, list) and all(isinstance(entry, dict) for entry in field):
        field = {entry.get("name"): entry.get("template") for entry in field}
    named: dict[Any, Any] = field if isinstance(field, dict) else {DEFAULT: field}
    if not all(isinstance(text, str) for pair in named.items() for text in pair):
        raise SourceError(
            f"chat_template in {origin} is neither a template nor a list of named templates.",
            "Restore the file from its origin.",
        )
    return [(name, origin, template) for name, template in named.items()]

"""From a TOML file to a `Recipe`, with errors in the writer's terms."""

import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from ..core.documents import read_user_text
from ..core.errors import UsageError, did_you_mean
from .schema import Recipe
from .table import Table

ADVICE = "docs/reference/recipes.md lists what a recipe may say."


def read_recipe(path: Path) -> Recipe:
    try:
        data = tomllib.loads(read_user_text(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(
            f"{path} is not valid TOML: {error}.",
            "Put text in straight quotes, and a Windows path in single ones.",
        ) from None
    return parse_recipe(_migrated(data), str(path), path.absolute().parent)


def _migrated(data: dict[str, Any]) -> dict[str, Any]:
    """Version 0.1 also took the projector's type as `mmproj` under `[llama_cpp]`."""
    table = data.get("llama_cpp")
    if isinstance(table, dict) and "mmproj" in table:
        data.setdefault("projector", table.pop("mmproj"))
    return data


def parse_recipe(data: Mapping[str, Any], origin: str, folder: Path = Path()) -> Recipe:
    try:
        return Recipe.model_validate(data, context={"folder": folder})
    except ValidationError as error:
        raise UsageError("\n".join(f"{origin}: {_explain(f)}" for f in error.errors()), ADVICE) from None


def _explain(fault: ErrorDetails) -> str:
    place = fault["loc"]
    key = ".".join(map(str, place))
    if fault["type"] == "extra_forbidden":
        return f"{key} is not a known key. {_suggest(place)}".strip()
    message = fault["msg"].removeprefix("Value error, ").replace("a valid tuple", "a list in [brackets]")
    return f"{key}: {message}." if key else f"{message}."


def _suggest(place: Sequence[str | int]) -> str:
    *path, word = map(str, place)
    if path and word in Recipe.model_fields:
        return f"Move it above the first [table], or TOML counts it as part of [{path[0]}]."
    table: type[Table] = Recipe
    for part in path:
        field = table.model_fields.get(part)
        if field:
            inner = (field.annotation, *get_args(field.annotation))
            table = next((t for t in inner if isinstance(t, type) and issubclass(t, Table)), table)
    return did_you_mean(word, table.model_fields)

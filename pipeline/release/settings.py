"""The settings that make a file, in the form that its entry in a manifest records."""

from collections.abc import Mapping
from pathlib import Path

from ...core.digests import digest_of, file_digest
from ...formats.manifest import Settings
from ...recipes.options import OPTIONS
from ...recipes.schema import Recipe
from ...recipes.table import Table, declared_keys
from ..request import Request
from .artifact import Artifact

SPLIT_SIZE, ADAPTER_ONLY = "split_size", "adapter_only"
# By the setting that it sets, each option that sets one.
SETTING_OPTIONS = {
    option.key or option.name: option for option in OPTIONS if option.key or option.name == ADAPTER_ONLY
}
MATRIX_ORIGINS = {"imatrix.file", "imatrix.calibration", "imatrix.sample"}
# These say which files there are, or whether they are published, and not how they are made.
NOT_SETTINGS = ("source", "quants", "mixes", "imatrix.publish_text")
# Any other text may be a path, or the name of a private model.
PLAIN_TEXTS = ("name", "revision", "rounding", "projector")
HASH_DIGITS = 16


def shapes_matrix(key: str) -> bool:
    return key == "rounding" or key.startswith("imatrix.")


def settings_of(request: Request, artifact: Artifact) -> Settings:
    values = command_values(request)
    own = recipe_values(request)
    if artifact.kept_matrix and artifact.kept_matrix.settings:
        values = {key: value for key, value in values.items() if not shapes_matrix(key)}
        values |= {k: value for k, value in artifact.kept_matrix.settings.values.items() if shapes_matrix(k)}
    values.pop(SPLIT_SIZE, None)
    if artifact.split_size:
        values[SPLIT_SIZE] = str(artifact.split_size)
    options = {key: own.get(key) for key in sorted({*values, *own}) if values.get(key) != own.get(key)}
    if not artifact.uses_imatrix:
        values = {key: value for key, value in values.items() if not shapes_matrix(key)}
    return Settings(values=values, options=options, recipe=recipe_identity(request))


def command_values(request: Request) -> dict[str, str]:
    """The recipe's settings, with the options laid over them."""
    return _values(request.recipe) | ({ADAPTER_ONLY: "true"} if request.options.adapter_only else {})


def recipe_values(request: Request) -> dict[str, str]:
    """A source without a recipe has none: a revision in its URL counts as an option."""
    return _values(request.found.recipe) if request.found.name else {}


def recipe_identity(request: Request) -> str | None:
    if request.found.name:
        return digest_of(request.found.name)[:HASH_DIGITS]
    return None


def stated_keys(request: Request) -> set[str]:
    """Those that this command's own options set, be it to the default."""
    stated = {key for key, option in SETTING_OPTIONS.items() if getattr(request.options, option.name)}
    if stated & MATRIX_ORIGINS:  # Any of them replaces the others.
        stated |= MATRIX_ORIGINS
    own = recipe_values(request)
    return stated | {key for key, value in command_values(request).items() if value != own.get(key)}


def in_words(key: str, values: Mapping[str, str]) -> str:
    """A setting as the user would type it."""
    name = SETTING_OPTIONS[key].flag if key in SETTING_OPTIONS else key
    if key not in values:
        return f"no {name}"
    return f"{name} {values[key]}" if key in (*PLAIN_TEXTS, SPLIT_SIZE) else name


def _values(recipe: Recipe) -> dict[str, str]:
    values = {}
    for key, declared, value in declared_keys(recipe):
        is_setting = declared and declared.target in ("tensors", "imatrix", "header", "projector", "draft")
        if not is_setting or value is None or key in NOT_SETTINGS:
            continue
        table = getattr(recipe, key, None)
        if isinstance(table, Table):
            for name, inner in table.model_dump(exclude_defaults=True).items():
                values[f"{key}.{name}"] = _as_text(name, inner)
        else:
            values[key] = _as_text(key, value)
    return values


def _as_text(key: str, value: object) -> str:
    if isinstance(value, int) or key in PLAIN_TEXTS:
        return str(value).lower() if isinstance(value, bool) else str(value)
    if isinstance(value, Path):
        digest = file_digest(value) if value.is_file() else digest_of(str(value))
    else:
        digest = digest_of(value)
    return f"sha256:{digest[:HASH_DIGITS]}"

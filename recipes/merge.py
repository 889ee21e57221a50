"""A recipe with a command's options laid over it."""

import os
from typing import Any

from ..core.errors import UsageError
from ..formats.file_names import names_gguf, quant_tag
from ..formats.quants import fitted_name, quant_names
from .options import OPTIONS, Options
from .reader import parse_recipe
from .schema import Recipe


def with_options(recipe: Recipe, options: Options) -> Recipe:
    """An option replaces its key, but waivers and parts to leave out add to the recipe's."""
    data = recipe.model_dump(exclude_unset=True)
    if options.imatrix or options.calibration or options.sample_calibration:
        # A matrix has one origin, so any of these options replaces all that the recipe names.
        data["imatrix"] = data.get("imatrix", {}) | {"file": None, "calibration": None, "sample": False}
    for option in OPTIONS:
        value = getattr(options, option.name)
        if option.key and value:
            _set_key(data, option.key, value)
    data["waivers"] = {**recipe.waivers, **options.waivers}
    if options.leave_out:
        data["leave_out"] = sorted({*recipe.leave_out, *options.leave_out})
    quants = list(options.quants)
    if options.fit:
        quants.append(fitted_name(options.fit))
    if options.layout:
        address = os.fspath(options.layout)
        if not names_gguf(address):
            raise UsageError(
                f"--layout is {address}, which is no GGUF file.", "Name one file, here or on the Hub."
            )
        quants.append(f"{quant_tag(address.partition('?')[0]) or 'LAYOUT'}_COPY")
        data["mixes"] = data.get("mixes", {}) | {quants[-1]: {"types_file": address}}
    own_mixes = tuple(data.get("mixes", ()))
    data["quants"] = quant_names(quants or recipe.quants, own_mixes)
    return parse_recipe(data, "options")


def _set_key(data: dict[str, Any], key: str, value: Any) -> None:
    table, _, name = key.rpartition(".")
    if table:
        data = data.setdefault(table, {})
    data[name] = os.fspath(value) if isinstance(value, os.PathLike) else value

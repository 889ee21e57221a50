"""`init`: a first recipe for a source."""

import os
import re
from pathlib import Path
from typing import Any

import tomlkit

from ...core.errors import UsageError, system_errors_explained
from ...recipes.catalogue import OWN, find_source
from ...recipes.options import PathLike, parse_options
from ..request import Request, resolve

HINTS = """
# Where `ggufpress publish` and `republish` send it:
# [destination]
# to = "hf://your-name/{name}-GGUF"
"""


@system_errors_explained()
def draft_recipe(source: PathLike, **options: Any) -> Path:
    """Write a recipe among the user's own, and return its path. An existing one is never replaced."""
    parsed = parse_options(options, "init")
    folder = parsed.recipes or OWN
    found = find_source(os.fspath(source), folder if folder.is_dir() else None)
    request = resolve(found, parsed)
    name = re.sub(r"[^\w.]+", "-", request.name.lower()).strip("-.") or "model"
    path = folder / f"{name}.toml"
    if path.exists():
        raise UsageError(f"{path} exists already.", "Edit it, or remove it first.")
    recipe = {
        "source": _address(request, folder),
        **({"checkpoint": _from_folder(parsed.checkpoint, folder)} if parsed.checkpoint else {}),
        **({"requantize": True} if parsed.requantize else {}),
        **({"revision": request.recipe.revision} if request.recipe.revision else {}),
        "quants": list(request.recipe.quant_names()),
    }
    code = [
        name for name in request.checkpoint.files.sizes if name.endswith(".py") and parsed.trust_remote_code
    ]
    trust = {"trusted_code": {name: request.checkpoint.files.digest(name) for name in code}} if code else {}
    folder.mkdir(parents=True, exist_ok=True)
    path.write_text(tomlkit.dumps(recipe | trust) + HINTS, encoding="utf-8")
    return path


def _address(request: Request, folder: Path) -> str:
    found = request.found
    if found.folder:
        return os.path.relpath(found.folder / (found.gguf or ""), folder.resolve())
    repo = request.checkpoint.origin.id
    return f"hf://{repo}/{found.gguf}" if found.gguf else repo


def _from_folder(source: PathLike, folder: Path) -> str:
    return os.path.relpath(source, folder.resolve()) if Path(source).exists() else os.fspath(source)

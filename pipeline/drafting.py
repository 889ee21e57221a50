"""`init`: a first recipe for a source."""

import os
import re
from pathlib import Path
from typing import Unpack

import tomlkit

from ..core.errors import UsageError, system_errors_explained
from ..recipes.catalogue import OWN
from .job import find, open_job
from .options import BuildOptions, PathLike

HINTS = """
# Where `ggufpress publish` and `republish` send it:
# [destination]
# to = "hf://your-name/{name}-GGUF"
"""


@system_errors_explained()
def draft_recipe(source: PathLike, **options: Unpack[BuildOptions]) -> Path:
    """Write a recipe among the user's own, and return its path. An existing one is never replaced."""
    folder = Path(options.get("recipes", OWN))
    found = find(source, {"recipes": folder} if folder.is_dir() else {})
    job = open_job(found, options)
    name = re.sub(r"[^\w.]+", "-", job.name.lower()).strip("-.") or "model"
    path = folder / f"{name}.toml"
    if path.exists():
        raise UsageError(f"{path} exists already.", "Edit it, or remove it first.")
    recipe = {
        "source": os.path.relpath(found.folder, folder.resolve()) if found.folder else job.origin.id,
        **({"revision": job.recipe.revision} if job.recipe.revision else {}),
        "quants": list(job.recipe.quant_names()),
    }
    code = [name for name in job.files.sizes if name.endswith(".py") and options.get("trust_remote_code")]
    trust = {"trusted_code": {name: job.files.digest(name) for name in code}} if code else {}
    folder.mkdir(parents=True, exist_ok=True)
    path.write_text(tomlkit.dumps(recipe | trust) + HINTS, encoding="utf-8")
    return path

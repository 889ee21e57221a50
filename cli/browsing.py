"""`init`, `list` and `inspect`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ..core.errors import UsageError
from ..core.sizes import human_size
from .command import Result, command
from .options import FILE, QUANT, RECIPES, SOURCE, SOURCE_OPTIONS, flag, taking

if TYPE_CHECKING:
    from ..formats.inspection import Inspection

SHOWN_CHARACTERS = 100


@command("init", "Qwen/Qwen3-4B --quant Q8_0 --quant Q4_K_M")
@taking(SOURCE, QUANT, *SOURCE_OPTIONS)
def init(source: str, **options: Any) -> Result:
    """Write a recipe for a source.

    With --trust-remote-code, the recipe pins the hashes of the source's Python files as they are now.
    """
    from ..pipeline.drafting import draft_recipe
    from .tables import say

    path = draft_recipe(source, **options)
    return Result(
        {"name": path.stem, "path": str(path)}, lambda: say(f"Wrote {path}. Next: ggufpress build {path}")
    )


@command("list", "")
@taking(RECIPES)
def list_recipes(recipes: str | None = None) -> Result:
    """List the recipes: your own and those that ship with ggufpress."""
    from ..recipes.catalogue import recipe_paths
    from .tables import show_table

    found = [_describe(name, path) for name, path in recipe_paths(Path(recipes) if recipes else None).items()]
    rows = [(r["name"], r["source"], " ".join(r["quants"]), r["error"] or r["proved"] or "") for r in found]
    exit_code = UsageError.exit_code if any(recipe["error"] for recipe in found) else 0
    return Result(
        {"recipes": found}, lambda: show_table(["Recipe", "Source", "Quants", "Proved on"], rows), exit_code
    )


def _describe(name: str, path: Path) -> dict[str, Any]:
    from ..recipes.reader import read_recipe

    try:
        recipe = read_recipe(path)
    except UsageError as error:
        return {"name": name, "source": "", "quants": [], "proved": None, "error": error.cause}
    return {
        "name": name,
        "source": recipe.source,
        "quants": recipe.quant_names(),
        "proved": recipe.proved,
        "error": None,
    }


@command("inspect", "dist/gpt2/gpt2-Q8_0.gguf --tensors")
@taking(click.argument("file", type=FILE), flag("--tensors", "List every tensor."))
def inspect(file: str, tensors: bool = False) -> Result:
    """Show a GGUF file's keys and tensors."""
    from ..formats.inspection import inspect_file

    inspection = inspect_file(Path(file))
    return Result(inspection, lambda: _show_inspection(inspection, tensors))


def _show_inspection(inspection: "Inspection", every_tensor: bool) -> None:
    from .tables import say, show_table

    say(f"{inspection.name}: {human_size(inspection.size)}, {len(inspection.tensors)} tensors", "bold")
    show_table(["Key", "Value"], [(key, _brief(key, value)) for key, value in inspection.metadata.items()])
    groups: dict[tuple[str, ...], list[int]] = {}
    for tensor in inspection.tensors:
        shape = " x ".join(map(str, tensor.shape))
        groups.setdefault((tensor.name, shape, tensor.type) if every_tensor else (tensor.type,), []).append(
            tensor.size
        )
    if groups:
        say()
        titles = ["Tensor", "Shape", "Type"] if every_tensor else ["Type", "Tensors>"]
        rows = [
            (*key, *([] if every_tensor else [len(sizes)]), human_size(sum(sizes)))
            for key, sizes in groups.items()
        ]
        show_table([*titles, "Size>"], rows)


def _brief(key: str, value: Any) -> str:
    if isinstance(value, dict):
        return f"{value['length']:,} items: {json.dumps(value['first'], ensure_ascii=False)[1:-1]}, …"
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return (
        text
        if len(text) <= SHOWN_CHARACTERS or key.startswith("ggufpress.")
        else f"{text[:SHOWN_CHARACTERS]}…"
    )


COMMANDS = (init, list_recipes, inspect)

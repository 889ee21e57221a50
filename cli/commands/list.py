"""`list`."""

from pathlib import Path
from typing import Any

from ...core.errors import UsageError
from ..command import Result, command


@command("list", "")
def list_recipes(recipes: str | None = None) -> Result:
    """List the recipes: your own and those that ship with ggufpress."""
    from ...recipes.catalogue import recipe_paths
    from ..tables import show_table

    found = [_describe(name, path) for name, path in recipe_paths(Path(recipes) if recipes else None).items()]
    rows = [(r["name"], r["source"], " ".join(r["quants"]), r["error"] or r["proved"] or "") for r in found]
    exit_code = UsageError.exit_code if any(recipe["error"] for recipe in found) else 0
    return Result(
        {"recipes": found}, lambda: show_table(["Recipe", "Source", "Quants", "Note"], rows), exit_code
    )


def _describe(name: str, path: Path) -> dict[str, Any]:
    from ...recipes.reader import read_recipe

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

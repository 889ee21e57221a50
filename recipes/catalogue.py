"""Finding recipes: the user's own, then those that ship with ggufpress."""

from dataclasses import dataclass
from pathlib import Path

from ..core.addresses import hub_address, is_hub_id
from ..core.errors import UsageError, did_you_mean
from .reader import read_recipe
from .schema import Recipe

SHIPPED = Path(__file__).parent
OWN = Path("recipes")


@dataclass(frozen=True)
class Found:
    """`name` is None for a Hub id or a folder without a recipe. `folder` is set if the source is one.

    A `matched` source is not the recipe's own, but one that its watch patterns found.
    """

    name: str | None
    recipe: Recipe
    folder: Path | None = None
    matched: bool = False


def recipe_paths(own: Path | None = None) -> dict[str, Path]:
    """By name. A user's recipe hides a shipped one of the same name."""
    if own and not own.is_dir():
        raise UsageError(f"{own} is not a folder.", "Give --recipes the folder that holds your TOML files.")
    paths = [*SHIPPED.glob("*.toml"), *(own or OWN).glob("*.toml")]
    return dict(sorted({path.stem.lower(): path for path in paths if not path.name.startswith(".")}.items()))


def find_source(source: str, own: Path | None = None) -> Found:
    """SOURCE is tried as a recipe file, a recipe's name, a folder, and a Hub id or URL."""
    path, recipes = Path(source).expanduser(), recipe_paths(own)
    if path.suffix.lower() == ".toml":
        return load_found(path)
    if source.lower() in recipes:
        named = load_found(recipes[source.lower()])
        if (path / "config.json").is_file() and named.folder != path.resolve():
            raise UsageError(
                f"{source} names both a recipe and a folder here.",
                f"Write ./{source} for the folder, or {recipes[source.lower()]} for the recipe.",
            )
        return named
    if found := _locate(None, Recipe.model_construct(source=source), Path()):
        return found
    hint = f"Name its folder, {path.parent}. " if path.is_file() else did_you_mean(source, recipes)
    raise UsageError(
        f"{source!r} is not a recipe, a folder or a Hub id (owner/model).",
        f"{hint}`ggufpress list` shows the recipes.",
    )


def load_found(path: Path) -> Found:
    recipe = read_recipe(path)
    if not recipe.source:
        return Found(path.stem, recipe)
    if found := _locate(path.stem, recipe, path.parent):
        return found
    raise UsageError(
        f"{path}: source {recipe.source!r} is neither a folder nor a Hub id (owner/model).",
        "A relative path starts at the recipe's own folder.",
    )


def _locate(name: str | None, recipe: Recipe, base: Path) -> Found | None:
    folder = base / Path(recipe.source).expanduser()
    if recipe.source and folder.is_dir():
        return Found(name, recipe, folder.resolve())
    repo, revision = hub_address(recipe.source) or (recipe.source.strip(), None)
    if not is_hub_id(repo):
        return None
    return Found(name, recipe.model_copy(update={"source": repo, "revision": recipe.revision or revision}))

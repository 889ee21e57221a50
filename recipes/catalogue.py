"""Finding recipes: the user's own, then those that ship with ggufpress."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from ..core.errors import UsageError, did_you_mean
from ..formats.file_names import names_gguf
from .reader import read_recipe
from .schema import Recipe

SHIPPED = Path(__file__).parent
OWN = Path("recipes")
# Where a path could stand as well, only a text that begins like this names something on the Hub.
HUB_PREFIX = re.compile(r"^\s*(hf://|(https?://)?(www\.)?(huggingface|hf)\.co/)", re.IGNORECASE)


@dataclass(frozen=True)
class Found:
    """`name` is None for a Hub id or a folder without a recipe. `folder` is set if the source is one.

    A `matched` source is not the recipe's own, but one that its watch patterns found. `gguf` is the name
    of a file in the folder or the repository, if that file is the source.
    """

    name: str | None
    recipe: Recipe
    folder: Path | None = None
    matched: bool = False
    gguf: str | None = None


def recipe_paths(own: Path | None = None) -> dict[str, Path]:
    """By name. A user's recipe hides a shipped one of the same name."""
    if own and not own.is_dir():
        raise UsageError(f"{own} is not a folder.", "Give --recipes the folder that holds your TOML files.")
    paths = [*SHIPPED.glob("*.toml"), *(own or OWN).glob("*.toml")]
    return dict(sorted({path.stem.lower(): path for path in paths if not path.name.startswith(".")}.items()))


def find_source(source: str, own: Path | None = None) -> Found:
    """SOURCE is tried as a recipe file, a recipe's name, a folder or a GGUF file, and a Hub id or URL."""
    path = Path(source).expanduser()
    recipes = recipe_paths(own)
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
    found = _locate(None, Recipe.model_construct(source=source), Path())
    if found:
        return found
    if names_gguf(source):
        raise UsageError(f"{source} is not a file.", "For one on the Hub, write hf://owner/repo/NAME.gguf.")
    hint = f"Name its folder, {path.parent}. " if path.is_file() else did_you_mean(source, recipes)
    raise UsageError(
        f"{source!r} is not a recipe, a folder or a Hub id (owner/model).",
        f"{hint}`ggufpress list` shows the recipes.",
    )


def load_found(path: Path) -> Found:
    recipe = read_recipe(path)
    if not recipe.source:
        return Found(path.stem, recipe)
    found = _locate(path.stem, recipe, path.parent)
    if found:
        return found
    raise UsageError(
        f"{path}: source {recipe.source!r} is neither a folder, a GGUF file nor a Hub id (owner/model).",
        "A relative path starts at the recipe's own folder.",
    )


def _locate(name: str | None, recipe: Recipe, base: Path) -> Found | None:
    folder = base / Path(recipe.source).expanduser()
    if recipe.source and folder.is_dir():
        return Found(name, recipe, folder.resolve())
    if names_gguf(recipe.source) and folder.is_file():
        return Found(name, recipe, folder.parent.resolve(), gguf=folder.name)
    repo, revision, gguf = parse_hub_file(recipe.source) or (*parse_model_id(recipe.source), None)
    if not repo or (names_gguf(recipe.source) and not gguf and not HUB_PREFIX.match(recipe.source)):
        return None
    on_hub = recipe.model_copy(update={"source": repo, "revision": recipe.revision or revision})
    return Found(name, on_hub, gguf=gguf)


def parse_hub_file(text: str) -> tuple[str, str | None, str] | None:
    """The repository, any revision, and the path in `hf://owner/repo/X.gguf` or in a link to such a file."""
    from huggingface_hub.utils import parse_hf_uri

    prefix = HUB_PREFIX.match(text)
    if not prefix or not names_gguf(text):
        return None
    scheme = "hf://" if prefix[1].lower() == "hf://" else "https://huggingface.co/"
    with suppress(ValueError):
        uri = parse_hf_uri(scheme + text[prefix.end() :].strip())
        if uri.type == "model" and uri.path_in_repo:
            return uri.id, uri.revision, uri.path_in_repo
    return None


def parse_model_id(text: str) -> tuple[str | None, str | None]:
    """The id and any revision in `owner/repo`, `hf://…` or a browser's URL. Two Nones if it is no model's."""
    from huggingface_hub.utils import parse_hf_uri

    path, _, revision = HUB_PREFIX.sub("", text).strip().strip("/").partition("@")
    if not HUB_PREFIX.match(text) and (revision or path.count("/") != 1):
        return None, None
    # The client's parser takes neither git's address of a repository, nor the page of a commit.
    path = re.sub("^([^/]+/[^/]+)/commit/", r"\1/tree/", path.removesuffix(".git"))
    with suppress(ValueError):
        uri = parse_hf_uri(f"https://huggingface.co/{path}")
        if uri.type == "model":
            return uri.id, uri.revision or unquote(revision) or None
    return None, None

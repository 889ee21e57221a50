"""What all tables of a recipe share."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
)

from ..core.errors import UsageError
from ..formats.runtime_names import PIN, TAG


class Table(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


Target = Literal["tensors", "imatrix", "header", "projector", "draft", "verdict", "card", "nothing"]


@dataclass(frozen=True)
class Stale:
    """What a change to a key makes stale in a release. On a table, it holds for each of its keys.

    `hashed_in` names the input of the manifest that already covers the key. Without it, the key gets an input
    of its own whenever it is not at its default, which is right for any new key.

    Some keys only point at something, such as a revision or a runtime, and that thing is what is hashed. The
    others with `hashed_in` were hashed together in released manifests. A hash cannot be taken apart, so
    giving them inputs of their own would have published quants and matrices made again for nothing.
    """

    target: Target
    hashed_in: str | None = None


NOTHING_STALE = Stale("nothing")


def declared_keys(table: Table, prefix: str = "") -> Iterator[tuple[str, Stale | None, Any]]:
    """Each key's dotted name, its declaration if it has one, and its value unless that is the default."""
    for name, info in type(table).model_fields.items():
        value = getattr(table, name)
        declared = next((item for item in info.metadata if isinstance(item, Stale)), None)
        if isinstance(value, Table) and not declared:
            yield from declared_keys(value, f"{prefix}{name}.")
        else:
            changed = {} if value == info.default else table.model_dump(include={name})
            yield prefix + name, declared, changed.get(name)


def beside_recipe(path: Path, info: ValidationInfo) -> Path:
    return Path((info.context or {}).get("folder", "."), path.expanduser())


def path_or_id(name: str, info: ValidationInfo) -> str:
    path = beside_recipe(Path(name), info)
    return str(path) if path.exists() else name


def _runtime_place(place: str, info: ValidationInfo) -> str:
    if place == PIN or TAG.fullmatch(place):
        return place
    return str(beside_recipe(Path(place), info).absolute())


def _with_unit(size: object) -> object:
    if isinstance(size, str) and size.strip().upper().endswith(tuple("KMGT")):
        return size.strip() + "B"
    return size


# A relative path in a recipe starts at the recipe's own folder.
RecipePath = Annotated[Path, AfterValidator(beside_recipe)]

RuntimePlace = Annotated[str, Field(min_length=1), AfterValidator(_runtime_place)]

# Bytes, or a text such as 40G, 40GB (powers of 1000, as llama.cpp and the Hub count) or 40GiB.
Size = Annotated[ByteSize, BeforeValidator(_with_unit), Field(gt=0)]


def parse_size(size: int | str, option: str) -> int:
    try:
        return int(TypeAdapter(Size).validate_python(size))
    except ValidationError:
        raise UsageError(
            f"{option} is {size!r}, which is not a size.", "Write one such as 500M or 40G."
        ) from None

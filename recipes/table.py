"""What all tables of a recipe share."""

from pathlib import Path
from typing import Annotated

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


class Table(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


def _beside_recipe(path: Path, info: ValidationInfo) -> Path:
    return Path((info.context or {}).get("folder", "."), path.expanduser())


def _with_unit(size: object) -> object:
    return (
        size.strip() + "B" if isinstance(size, str) and size.strip().upper().endswith(tuple("KMGT")) else size
    )


# A relative path in a recipe starts at the recipe's own folder.
RecipePath = Annotated[Path, AfterValidator(_beside_recipe)]

# Bytes, or a text such as 40G, 40GB (powers of 1000, as llama.cpp and the Hub count) or 40GiB.
Size = Annotated[ByteSize, BeforeValidator(_with_unit), Field(gt=0)]


def parse_size(size: int | str, option: str) -> int:
    try:
        return int(TypeAdapter(Size).validate_python(size))
    except ValidationError:
        raise UsageError(
            f"{option} is {size!r}, which is not a size.", "Write one such as 500M or 40G."
        ) from None

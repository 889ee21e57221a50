"""What all tables of a recipe share."""

from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, BeforeValidator, ByteSize, ConfigDict, Field, ValidationInfo


class Table(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


def _beside_recipe(path: Path, info: ValidationInfo) -> Path:
    return Path((info.context or {}).get("folder", "."), path.expanduser())


def _with_unit(size: object) -> object:
    return size.strip() + "B" if isinstance(size, str) and size.strip()[-1:].upper() in "KMGT" else size


# A relative path in a recipe starts at the recipe's own folder.
RecipePath = Annotated[Path, AfterValidator(_beside_recipe)]

# Bytes, or a text such as 40G, 40GB (powers of 1000, as llama.cpp and the Hub count) or 40GiB.
Size = Annotated[ByteSize, BeforeValidator(_with_unit), Field(gt=0)]

"""The tables of a recipe that shape its quants and say how they are judged."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, ValidationInfo, model_validator

from ..core.documents import read_user_text
from ..core.errors import UsageError
from ..formats.file_names import names_gguf
from ..formats.quants import ALIASES, FILE_TYPES, quant_name
from ..formats.tensor_type_file import parse_tensor_types
from .table import RecipePath, Stale, Table, beside_recipe, parse_size, path_or_id

# The rule that compares a quant with a smaller one is safe from this many tokens on.
QUALITY_TOKENS = 256
# Figures that others will quote get this many, unless the recipe sets a number.
PUBLISHED_TOKENS = 8192


def _standard_mix(name: str) -> str:
    try:
        return quant_name(name)
    except UsageError as error:
        raise ValueError(f"{error.cause} {error.advice}") from None


def fitted_size(size: int | str | None) -> int | str | None:
    """Bytes, or the name of a standard mix."""
    if size is None or (isinstance(size, str) and (size := _spelling(size)) in FILE_TYPES):
        return size
    return parse_size(size, "A mix's size")


def _pattern(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"{pattern!r} is not a regular expression: {error}") from None
    return pattern


def _spelling(quant: str) -> str:
    return ALIASES.get(quant.upper(), quant.upper())


QuantName = Annotated[str, AfterValidator(_spelling)]
Cosine = Annotated[float, Field(ge=-1, le=1)]
Cap = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class MixTable(Table):
    """`[mixes.NAME]`: one of llama.cpp's mixes, with other types for the tensors that patterns match.

    Or else a `size`, for which the types are searched.
    """

    base: Annotated[str, AfterValidator(_standard_mix)] = ""
    """The standard quant that the mix starts from."""
    types: Mapping[Annotated[str, AfterValidator(_pattern)], Annotated[str, AfterValidator(str.upper)]] = {}
    """A tensor type for each regular expression. The first one that is found in a tensor's name wins."""
    size: Annotated[int | str | None, AfterValidator(fitted_size)] = None
    """A size, or a standard quant that is as large, for which the types are searched. It replaces `base` and
    `types`."""

    types_file: Annotated[str, AfterValidator(path_or_id)] = ""
    """A file in the format of `llama-quantize --tensor-type-file`, whose patterns follow those of `types`. Or
    a GGUF file, here or on the Hub, whose header gives each tensor's type; that needs no `base`."""

    @model_validator(mode="before")
    @classmethod
    def _read_types_file(cls, table: Any, info: ValidationInfo) -> Any:
        """A text file is read at once. A GGUF file may be on the Hub, so it waits until it is needed."""
        name = table.get("types_file") if isinstance(table, dict) else None
        if not name or not isinstance(name, str) or names_gguf(name):
            return table
        read = parse_tensor_types(read_user_text(beside_recipe(Path(name), info)))
        own = table.get("types", {})
        types = (
            own | {pattern: kind for pattern, kind in read.items() if pattern not in own}
            if isinstance(own, dict)
            else own
        )
        return {key: value for key, value in table.items() if key != "types_file"} | {"types": types}

    @model_validator(mode="after")
    def _base_or_size(self) -> Self:
        if bool(self.base or self.types_file) == bool(self.size) or (self.size and self.types):
            raise ValueError("give either base, with any types, or size")
        return self


class ImatrixTable(Table):
    """`[imatrix]`: a matrix to read, or a text to compute one from, in at most `chunks` runs of the model.

    With `sample`, the default text is used, of which the model writes a part. That also happens unasked, if a
    quant needs a matrix. Either text, and the name of the user's file, stay out of a release unless
    `publish_text` is set.
    """

    file: Annotated[RecipePath | None, Stale("imatrix", "calibration")] = None
    """An importance matrix in either of llama.cpp's formats."""
    calibration: Annotated[RecipePath | None, Stale("imatrix", "calibration")] = None
    """A text, chats or training rows to compute the matrix from."""
    sample: Annotated[bool, Stale("imatrix")] = False
    """Calibrate on the default text, alone or after `calibration`."""
    sampled_tokens: Annotated[int | None, Stale("imatrix")] = Field(None, ge=256)
    """The length of that text. Without this key it is 14,336 tokens."""
    chunk_tokens: Annotated[int, Stale("imatrix", "calibration")] = Field(512, ge=32)
    """The number of tokens in one run of the model."""
    chunks: Annotated[int | None, Stale("imatrix", "calibration")] = Field(None, ge=1)
    """The most runs to make. Without this key the whole text is read."""
    publish_text: Annotated[bool, Stale("imatrix", "published_text")] = False
    """Put the calibration text into the release, and the name of its file into the headers."""

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if self.file and (self.calibration or self.sample):
            raise ValueError(
                f"give either file or {'calibration' if self.calibration else 'sample'}, not both"
            )
        return self


class QualityTable(Table):
    """`[quality]`: the text that quants are compared on, and bounds for all of them or for each by name."""

    text: Annotated[RecipePath | None, Stale("verdict", "thresholds")] = None
    """Your own text, chats or training rows to measure the quants on, in place of the built-in ones."""
    tokens: Annotated[int, Stale("verdict", "depth")] = Field(QUALITY_TOKENS, ge=16)
    """The number of tokens to measure on. Without this key, `publish` takes 8,192."""
    max_kl: Annotated[Cap | Mapping[QuantName, Cap] | None, Stale("verdict", "thresholds")] = None
    """The highest KL that passes, for all quants or for each by its name."""
    min_cosine: Annotated[Cosine | Mapping[QuantName, Cosine] | None, Stale("verdict")] = None
    """The same for an embedding model: the lowest mean cosine that passes."""
    max_score_difference: Annotated[Cap | Mapping[QuantName, Cap] | None, Stale("verdict")] = None
    """The same for a reranker: the largest mean change of a score that passes."""

    @property
    def bounds(self) -> dict[str, float | Mapping[str, float] | None]:
        return {"kl": self.max_kl, "cosine": self.min_cosine, "score_difference": self.max_score_difference}

    def bound(self, measure: str, quant: str) -> float | None:
        bound = self.bounds[measure]
        return bound.get(quant) if isinstance(bound, Mapping) else bound

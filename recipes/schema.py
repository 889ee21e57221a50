"""What a recipe may say."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Literal, Self, cast

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    StringConstraints,
    field_validator,
    model_validator,
)

from ..core.errors import UsageError
from ..formats.quants import ALIASES, DEFAULT_QUANTS, FILE_TYPES, FITTED, Rounding, quant_names
from ..formats.sampling import LARGEST_SETTING, SAMPLING_PREFIX, SETTINGS, SHARES, WHOLE_SETTINGS
from .chat_tables import ChatTable, InfillTable
from .quant_tables import ImatrixTable, MixTable, QualityTable, fitted_size
from .table import NOTHING_STALE, RecipePath, RuntimePlace, Size, Stale, Table, folder_or_id
from .tokenizer_table import TokenizerTable

Words = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
Sha256 = Annotated[str, StringConstraints(strip_whitespace=True, to_lower=True, pattern="^[0-9a-fA-F]{64}$")]

# Keys that change how a file loads or runs come from the source, where the gate can judge them.
DESCRIPTIVE_KEYS = re.compile(
    r"general\.(author|version|organization|finetune|basename|description|quantized_by|size_label|url|doi"
    r"|uuid|repo_url)|custom\.[a-z0-9_.]+"
)


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _with_dotted_keys(table: object, prefix: str = "") -> object:
    """TOML reads a key that was typed without quotes as tables within tables."""
    if not isinstance(table, dict):
        return {prefix.removesuffix("."): table} if prefix else table
    return {
        key: value
        for name, inner in table.items()
        for key, value in cast(dict[str, object], _with_dotted_keys(inner, f"{prefix}{name}.")).items()
    }


def _sampling_number(key: str, value: object) -> float:
    setting = key.removeprefix(SAMPLING_PREFIX)
    if setting not in SETTINGS:
        raise ValueError(f"llama.cpp has no setting {key}; it has {', '.join(SETTINGS)}")
    is_whole, most = setting in WHOLE_SETTINGS, 1 if setting in SHARES else LARGEST_SETTING
    with suppress(ValueError):
        number = float(str(value))
        if -is_whole <= number <= most and (number.is_integer() or not is_whole):
            return number
    wanted = "a whole number" if is_whole else "a number from 0 to 1" if most == 1 else "a number from 0 up"
    raise ValueError(f"{key} is {value!r}, and must be {wanted}")


WordList = Annotated[tuple[Words, ...], BeforeValidator(_as_list)]


class DestinationTable(Table):
    to: Annotated[Words | None, Stale("card", "card")] = None
    private: Annotated[bool, NOTHING_STALE] = False
    allow_public: Annotated[bool, NOTHING_STALE] = False


class CardTable(Table):
    text: Annotated[str, Stale("card", "card")] = ""
    license: Annotated[Words | tuple[Words, ...] | None, Stale("header", "metadata")] = None
    license_files: Annotated[WordList, Stale("card")] = ()
    license_name: Annotated[Words | None, Stale("header")] = None
    license_link: Annotated[Words | None, Stale("header")] = None
    layout: Annotated[RecipePath | None, Stale("card")] = None
    tags: Annotated[WordList, Stale("header")] = ()
    language: Annotated[WordList, Stale("header")] = ()
    quantized_by: Annotated[Words | None, Stale("header")] = None
    base_model: Annotated[Words | None, Stale("header", "metadata")] = None
    pipeline_tag: Annotated[Words | None, Stale("header")] = None
    base_model_relation: Annotated[Literal["quantized", "finetune", "merge"] | None, Stale("card")] = None


class WatchTable(Table):
    author: Words
    pattern: Words


class LlamaCppTable(Table):
    tree: Annotated[RecipePath | None, Stale("tensors", "script")] = None
    python: Annotated[RecipePath | None, NOTHING_STALE] = None


class Recipe(Table):
    """`source` is empty only in a recipe that does nothing but watch for new models."""

    format: Annotated[Literal[1], NOTHING_STALE] = 1
    source: Annotated[str, StringConstraints(strip_whitespace=True), Stale("tensors", "weights")] = ""
    revision: Annotated[Words | None, Stale("tensors", "weights")] = None
    base: Annotated[Annotated[Words, AfterValidator(folder_or_id)] | None, Stale("header")] = None
    name: Annotated[Words | None, Stale("header", "metadata")] = None
    mixes: Annotated[dict[str, MixTable], Stale("tensors", "mix")] = {}
    quants: Annotated[tuple[str, ...], Field(min_length=1), Stale("tensors", "files")] = DEFAULT_QUANTS
    projector: Annotated[Literal["F32", "F16", "BF16", "Q8_0"] | None, Stale("projector")] = None
    text_only: Annotated[bool, Stale("card")] = False
    leave_out: Annotated[
        tuple[Literal["audio", "prediction_layers"], ...], BeforeValidator(_as_list), Stale("header")
    ] = ()
    rounding: Annotated[Rounding, Stale("tensors")] = "ggml"
    split_size: Annotated[Size | None, Stale("header", "layout")] = None
    bare_first_shard: Annotated[bool, Stale("header", "layout")] = False
    memory: Annotated[Size | None, Stale("verdict", "thresholds")] = None
    runtime: Annotated[tuple[RuntimePlace, ...], BeforeValidator(_as_list), Stale("verdict", "runtime")] = ()
    runner: Annotated[Words, NOTHING_STALE] = "ubuntu-latest"
    proved: Annotated[Literal["real weights", "tiny model", "not run"] | None, NOTHING_STALE] = None
    destination: DestinationTable = DestinationTable()
    card: CardTable = CardTable()
    metadata: Annotated[dict[str, str | float], Stale("header", "metadata")] = {}
    tokenizer: Annotated[TokenizerTable, Stale("header", "tokenizer")] = TokenizerTable()
    chat: Annotated[ChatTable, Stale("header", "tokenizer")] = ChatTable()
    infill: Annotated[InfillTable, Stale("header", "tokenizer")] = InfillTable()
    trusted_code: Annotated[dict[str, Sha256], NOTHING_STALE] = {}
    imatrix: ImatrixTable = ImatrixTable()
    quality: QualityTable = QualityTable()
    waivers: Annotated[dict[str, Words], Stale("verdict", "waivers")] = {}
    llama_cpp: LlamaCppTable = LlamaCppTable()
    watch: Annotated[tuple[WatchTable, ...], NOTHING_STALE] = ()

    def quant_names(self, typed: tuple[str, ...] | None = None) -> tuple[str, ...]:
        """The recipe's quants, or those typed in their place, once each in standard spelling."""
        return quant_names(typed or self.quants, tuple(self.mixes))

    def size_of_mix(self, name: str) -> int | str | None:
        """For a fitted quant: its bytes, or the standard mix that is as large."""
        if own := self.mixes.get(name):
            return own.size
        if fitted := FITTED.fullmatch(name):
            return fitted_size(fitted[1] if fitted[1] in FILE_TYPES else fitted[1].replace("_", "."))
        return None

    @field_validator("mixes")
    @classmethod
    def _name_mixes(cls, mixes: dict[str, MixTable]) -> dict[str, MixTable]:
        for name in map(str.upper, mixes):
            if not re.fullmatch("[A-Z0-9_]+([-.][A-Z0-9_]+)*", name) or name in FILE_TYPES or name in ALIASES:
                raise ValueError(f"{name} must be a new name of letters, digits, _ . and -, such as Q4_K_L")
        return {name.upper(): mix for name, mix in mixes.items()}

    @field_validator("metadata", mode="before")
    @classmethod
    def _describe_or_sample(cls, table: object) -> object:
        if not isinstance(metadata := _with_dotted_keys(table), dict):
            return table
        for key, value in metadata.items():
            if key.startswith(SAMPLING_PREFIX):
                metadata[key] = _sampling_number(key, value)
            elif not DESCRIPTIVE_KEYS.fullmatch(key):
                raise ValueError(f'{key} cannot be set; use a key such as "general.author" or "custom.note"')
            elif not isinstance(value, str):
                raise ValueError(f"{key} must be a string, in quotes")
        return metadata

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if not self.source and not self.watch:
            raise ValueError('source is missing; add a line such as source = "owner/model"')
        if self.watch and "{name}" not in (self.destination.to or ""):
            raise ValueError(
                'a recipe that watches needs destination.to = "hf://owner/{name}-GGUF" or the like'
            )
        if self.watch and self.imatrix.file:
            raise ValueError("imatrix.file fits one model; a recipe that watches needs imatrix.calibration")
        if self.rounding == "compensated" and self.imatrix.file:
            raise ValueError("compensated rounding needs a calibration text, which a matrix's file is not")
        try:
            self.quant_names()
            for bound in self.quality.bounds.values():
                self.quant_names(tuple(bound) if isinstance(bound, Mapping) else None)
        except UsageError as error:
            raise ValueError(f"{error.cause} {error.advice}".rstrip(".")) from None
        return self

"""What a recipe may say. `make docs` puts each key's docstring into the manual."""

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
from ..formats.quants import (
    ALIASES,
    DEFAULT_QUANTS,
    FILE_TYPES,
    FITTED,
    LARGEST_NUMBER_IN_TAG,
    Rounding,
    quant_names,
)
from ..formats.sampling import LARGEST_SETTING, SAMPLING_PREFIX, SETTINGS, SHARES, WHOLE_SETTINGS
from .chat_tables import ChatTable, InfillTable
from .quant_tables import ImatrixTable, MixTable, QualityTable, fitted_size
from .table import NOTHING_STALE, RecipePath, RuntimePlace, Size, Stale, Table, path_or_id
from .tokenizer_table import TokenizerTable

Words = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
SourcePlace = Annotated[Words, AfterValidator(path_or_id)]
Sha256 = Annotated[str, StringConstraints(strip_whitespace=True, to_lower=True, pattern="^[0-9a-fA-F]{64}$")]

OWN_DRAFT = "prediction_layers"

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
    is_whole = setting in WHOLE_SETTINGS
    most = 1 if setting in SHARES else LARGEST_SETTING
    with suppress(ValueError):
        number = float(str(value))
        if -is_whole <= number <= most and (number.is_integer() or not is_whole):
            return number
    wanted = "a number from 0 up"
    if is_whole:
        wanted = "a whole number"
    elif most == 1:
        wanted = "a number from 0 to 1"
    raise ValueError(f"{key} is {value!r}, and must be {wanted}")


WordList = Annotated[tuple[Words, ...], BeforeValidator(_as_list)]


class DestinationTable(Table):
    to: Annotated[Words | None, Stale("card", "card")] = None
    """Where `publish` and `republish` send the release: `hf://owner/repo`, or a folder that is taken from the
    working one. `{name}` stands for the source's name."""
    private: Annotated[bool, NOTHING_STALE] = False
    """Create the repository as a private one, and refuse one that is not private."""
    allow_public: Annotated[bool, NOTHING_STALE] = False
    """Publish openly although this recipe's own source is gated or private."""


class CardTable(Table):
    text: Annotated[str, Stale("card", "card")] = ""
    """Markdown for the card, which may hold placeholders such as `{name}`."""
    license: Annotated[Words | tuple[Words, ...] | None, Stale("header", "metadata")] = None
    """The licence or licences, in place of the source's."""
    license_files: Annotated[WordList, Stale("card")] = ()
    """Files of the source to publish as licences, although their names do not say so."""
    license_name: Annotated[Words | None, Stale("header")] = None
    """The name of a licence that the Hub does not list."""
    license_link: Annotated[Words | None, Stale("header")] = None
    """The address of the licence's text."""
    layout: Annotated[RecipePath | None, Stale("card")] = None
    """A Jinja template that arranges the card's sections."""
    tags: Annotated[WordList, Stale("header")] = ()
    """Tags to add to the source's."""
    language: Annotated[WordList, Stale("header")] = ()
    """The model's languages, in place of the source's."""
    quantized_by: Annotated[Words | None, Stale("header")] = None
    """Who made the files."""
    base_model: Annotated[Words | None, Stale("header", "metadata")] = None
    """The Hub id of the model that the card names as its base."""
    pipeline_tag: Annotated[Words | None, Stale("header")] = None
    """The Hub's name for the model's task, in place of the source's."""
    base_model_relation: Annotated[Literal["quantized", "finetune", "merge"] | None, Stale("card")] = None
    """How the files relate to `base_model`."""


class WatchTable(Table):
    author: Words
    """The account on the Hub whose models are watched."""
    pattern: Words
    """The names that match, where `*` stands for any text."""


class LlamaCppTable(Table):
    tree: Annotated[RecipePath | None, Stale("tensors", "script")] = None
    """A llama.cpp source tree, whose converter replaces the runtime's."""
    python: Annotated[RecipePath | None, NOTHING_STALE] = None
    """A Python interpreter that can run that converter."""


class Recipe(Table):
    """`source` is empty only in a recipe that does nothing but watch for new models."""

    format: Annotated[Literal[1], NOTHING_STALE] = 1
    """The version of the recipe's format."""
    source: Annotated[str, StringConstraints(strip_whitespace=True), Stale("tensors", "weights")] = ""
    """The model to convert: a Hub id, a URL on the Hub, a folder, or a GGUF file here or on the Hub."""
    revision: Annotated[Words | None, Stale("tensors", "weights")] = None
    """The source's branch, tag or commit."""
    checkpoint: Annotated[SourcePlace | None, Stale("header")] = None
    """The Hub id or the folder of the checkpoint that a GGUF source was made from. The gate then holds the
    files to it."""
    requantize: Annotated[bool, NOTHING_STALE] = False
    """Take a GGUF source that is a quant of under 8 bits. The card says so."""
    base: Annotated[SourcePlace | None, Stale("header")] = None
    """The Hub id or the folder of the model that a fine-tune was trained from."""
    name: Annotated[Words | None, Stale("header", "metadata")] = None
    """The model's name, with which its files begin. Characters that would mislead a shell or `llama-server
    -hf` are changed there."""
    mixes: Annotated[dict[str, MixTable], Stale("tensors", "mix")] = {}
    quants: Annotated[tuple[str, ...], Field(min_length=1), Stale("tensors", "files")] = DEFAULT_QUANTS
    """The quants and ladders to make."""
    projector: Annotated[Literal["F32", "F16", "BF16", "Q8_0"] | None, Stale("projector")] = None
    """The type of a vision model's projector, which is F16 unless you choose another."""
    draft: Annotated[SourcePlace | None, Stale("draft", "draft")] = None
    """A draft for speculative decoding: any source, or `"prediction_layers"` to put the model's own into a
    file of their own."""
    text_only: Annotated[bool, Stale("card")] = False
    """Leave out the model's vision and audio."""
    leave_out: Annotated[
        tuple[Literal["audio", "prediction_layers", "drafts"], ...],
        BeforeValidator(_as_list),
        Stale("header"),
    ] = ()
    """The parts of the model to build without."""
    rounding: Annotated[Rounding | None, Stale("tensors", "recipe.rounding")] = None
    """How weights are rounded to a quant's levels. Without this key it is `"compensated"`, except with
    `imatrix.file`, and for a standing file that has ggml's rounding."""
    split_size: Annotated[Size | None, Stale("header", "layout")] = None
    """The size of the largest shard, which is 200G unless you choose another."""
    bare_first_shard: Annotated[bool, Stale("header", "layout")] = False
    """Keep the first shard free of tensors, so that a new header is a small download."""
    memory: Annotated[Size | None, Stale("verdict", "thresholds")] = None
    """The most memory that the gate may use. Without this key it is 75% of the machine's."""
    runtime: Annotated[tuple[RuntimePlace, ...], BeforeValidator(_as_list), Stale("verdict", "runtime")] = ()
    """The builds of llama.cpp to judge with. The first one also makes the files."""
    runner: Annotated[Words, NOTHING_STALE] = "ubuntu-latest"
    """The GitHub runner on which the publishing workflow builds this model."""
    proved: Annotated[Literal["real weights", "tiny model", "not run"] | None, NOTHING_STALE] = None
    """How far the recipe has been tried. `ggufpress list` shows it, and nothing else reads it."""
    destination: DestinationTable = DestinationTable()
    card: CardTable = CardTable()
    metadata: Annotated[dict[str, str | float], Stale("header", "metadata")] = {}
    """Further keys for the header: sampling defaults, descriptions, and any key under `custom.`."""
    tokenizer: Annotated[TokenizerTable, Stale("header", "tokenizer")] = TokenizerTable()
    chat: Annotated[ChatTable, Stale("header", "tokenizer")] = ChatTable()
    infill: Annotated[InfillTable, Stale("header", "tokenizer")] = InfillTable()
    trusted_code: Annotated[dict[str, Sha256], NOTHING_STALE] = {}
    """The SHA-256 of each Python file of the source that may be run, by its name."""
    imatrix: ImatrixTable = ImatrixTable()
    quality: QualityTable = QualityTable()
    waivers: Annotated[dict[str, Words], Stale("verdict", "waivers")] = {}
    """The checks that may fail or not run, and the limits that you accept, each with your reason."""
    llama_cpp: LlamaCppTable = LlamaCppTable()
    watch: Annotated[tuple[WatchTable, ...], NOTHING_STALE] = ()

    def quant_names(self, typed: tuple[str, ...] | None = None) -> tuple[str, ...]:
        """The recipe's quants, or those typed in their place, once each in standard spelling."""
        return quant_names(typed or self.quants, tuple(self.mixes))

    def size_of_mix(self, name: str) -> int | str | None:
        """For a fitted quant: its bytes, or the standard mix that is as large."""
        own = self.mixes.get(name)
        if own:
            return own.size
        fitted = FITTED.fullmatch(name)
        if fitted:
            return fitted_size(fitted[1] if fitted[1] in FILE_TYPES else fitted[1].replace("_", "."))
        return None

    @field_validator("mixes")
    @classmethod
    def _name_mixes(cls, mixes: dict[str, MixTable]) -> dict[str, MixTable]:
        for name in map(str.upper, mixes):
            if not re.fullmatch("[A-Z0-9_]+([-.][A-Z0-9_]+)*", name) or name in FILE_TYPES or name in ALIASES:
                raise ValueError(f"{name} must be a new name of letters, digits, _ . and -, such as Q4_K_L")
            if any(int(number) > LARGEST_NUMBER_IN_TAG for number in re.findall(r"\d+", name)):
                raise ValueError(f"{name} holds a number that is too large for `llama-server -hf`")
        return {name.upper(): mix for name, mix in mixes.items()}

    @field_validator("metadata", mode="before")
    @classmethod
    def _describe_or_sample(cls, table: object) -> object:
        metadata = _with_dotted_keys(table)
        if not isinstance(metadata, dict):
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
        if self.rounding not in (None, "ggml") and self.imatrix.file:
            raise ValueError(
                f"{self.rounding} rounding needs a calibration text, which a matrix's file is not"
            )
        if self.draft == OWN_DRAFT and OWN_DRAFT in self.leave_out:
            raise ValueError(f"{OWN_DRAFT} cannot be both the draft and left out")
        try:
            self.quant_names()
            for bound in self.quality.bounds.values():
                self.quant_names(tuple(bound) if isinstance(bound, Mapping) else None)
        except UsageError as error:
            raise ValueError(f"{error.cause} {error.advice}".rstrip(".")) from None
        return self

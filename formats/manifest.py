"""`manifest.json`: what a release holds, what it was made from, and how each file was judged."""

from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Literal

from pydantic import ConfigDict, Field, ValidationError, field_validator

from ..core.documents import read_json
from ..core.errors import SourceError, UsageError
from ..core.source import SourceFiles
from .ollama import OllamaSettings
from .quants import FILE_TYPES, Rounding
from .report import Record, Report

MANIFEST = "manifest.json"
SUGGESTED = ("Q4_K_M", "Q8_0")

Role = Literal["model", "vocab", "imatrix", "projector", "adapter", "draft", "document"]
Hashes = Mapping[str, str]


class Verdict(Record):
    """The gate's word on the bytes with this hash. It holds while `inputs` do, and `lacked` is absent."""

    passed: bool
    sha256: str
    inputs: Hashes
    lacked: tuple[str, ...] = ()


class Settings(Record):
    """How a file was made: the `values` of those recipe keys that were not at their defaults.

    A file that a key names stands here as a hash. `options` has the keys that the command line set, each
    with what the recipe itself said then. `recipe` is a hash of the recipe's name, if there was one.
    """

    values: Mapping[str, str] = {}
    options: Mapping[str, str | None] = {}
    recipe: str | None = None


class FileEntry(Record):
    """`inputs` are hashes of what the file is made from, by name. Shards of one quant share them.

    Two files with the same `made_from` hash agree in every tensor that has the same type and derivation.
    `types` is a hash of the type of each of its quant's tensors, and `weights` counts this file's by type.
    """

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    name: str
    role: Role
    size: int
    sha256: str
    quant: str | None = None
    settings: Settings | None = None
    inputs: Hashes = {}
    made_from: str | None = Field(None, alias="basis")
    rounding: Rounding = "ggml"
    types: str | None = None
    weights: Mapping[str, int] = {}
    verdict: Verdict | None = None

    @property
    def uses_imatrix(self) -> bool:
        return "calibration" in self.inputs

    @field_validator("name")
    @classmethod
    def _stay_inside(cls, name: str) -> str:
        if PurePosixPath(name).name != name or name.startswith(".") or not name:
            raise ValueError("not a plain file name")
        return name


class Origin(Record):
    """`id` is a Hub id, with `commit`. For a folder it is the model's name; `folder` hashes the path."""

    id: str
    commit: str | None = None
    folder: str | None = None


class Guide(Record):
    """What the card tells a downloader. The cache of a `context` of so many tokens takes `cache_bytes`.

    `overrides` are sentences on what the publisher replaced, and `left_out` on the parts that the files
    lack. Only version 0.1 wrote `calibration`.
    """

    context: int = 0
    cache_bytes: int = 0
    prompt_format: str | None = None
    overrides: tuple[str, ...] = ()
    left_out: tuple[str, ...] = ()
    calibration: str = ""


class Manifest(Record):
    """`derivations` has a short hash for each tensor. `card` is a hash of what the card says of the model.

    A release that is not `published` is a build folder's. Only version 0.1 wrote `projector_left_out`.
    """

    format: Literal[1] = 1
    name: str
    kind: str
    source: Origin
    tools: Mapping[str, str]
    stages: Mapping[str, int]
    card: str = ""
    published: bool = False
    files: tuple[FileEntry, ...]
    derivations: Hashes = {}
    report: Report | None = None
    ollama: OllamaSettings | None = None
    fitted: Mapping[str, Mapping[str, str]] = {}
    projector_left_out: str | None = None
    guide: Guide | None = None

    def of_quant(self, quant: str) -> tuple[FileEntry, ...]:
        return tuple(entry for entry in self.files if entry.quant == quant)

    @property
    def takes_sound(self) -> bool:
        """Whether its projector is one for audio."""
        return bool(self.report and any(check.name == "audio_outputs" for check in self.report.checks))

    def with_role(self, *roles: Role) -> tuple[FileEntry, ...]:
        return tuple(entry for entry in self.files if entry.role in roles)

    @property
    def repeated_quants(self) -> dict[str, str]:
        """Each quant that holds the very tensors of another, and that other."""
        first: dict[object, str] = {}
        repeated = {}
        for quant in sorted(self.quants, key=lambda quant: quant not in FILE_TYPES):
            entry = self.of_quant(quant)[0]
            if entry.types and (original := first.setdefault((entry.made_from, entry.types), quant)) != quant:
                repeated[quant] = original
        return repeated

    @property
    def suggested_quant(self) -> str | None:
        """The one that the card's commands and the Modelfile name."""
        runnable = [quant for quant in self.quants if self.of_quant(quant)[0].role == "model"]
        runnable.sort(key=lambda quant: -sum(entry.size for entry in self.of_quant(quant)))
        return next((quant for quant in (*SUGGESTED, *runnable) if quant in runnable), None)

    @property
    def quants(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(entry.quant for entry in self.files if entry.quant))


def encode_record(record: Record) -> bytes:
    return record.model_dump_json(indent=1).encode() + b"\n"


def read_manifest(files: SourceFiles) -> Manifest | None:
    """None if there is no manifest, or if the file of that name is damaged or another tool's."""
    try:
        data = read_json(files, MANIFEST)
        return Manifest.model_validate(data)
    except SourceError:
        return None
    except ValidationError as error:
        # A word that this release does not know, such as a format or a role, is not damage.
        unknown = [fault for fault in error.errors() if fault["type"] == "literal_error"]
        if "stages" not in data or not unknown:
            return None
        tools = data.get("tools")
        version = f" ({tools['ggufpress']!s:.40})" if isinstance(tools, dict) and "ggufpress" in tools else ""
        raise UsageError(
            f"{MANIFEST} in {files.label} has the {unknown[0]['loc'][-1]} {unknown[0]['input']!r:.60}, "
            f"which a newer ggufpress{version} wrote.",
            "Upgrade ggufpress.",
        ) from None

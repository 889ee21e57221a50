"""The keyword arguments of the API. Each is the command-line option of the same name."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, TypedDict

from ..core.errors import UsageError, did_you_mean
from ..formats.quants import Rounding
from ..recipes.table import parse_size

PathLike = str | os.PathLike[str]


class SourceOptions(TypedDict, total=False):
    base: PathLike
    chat_template: PathLike
    revision: str
    trust_remote_code: bool
    recipes: PathLike
    threads: int


class GateOptions(SourceOptions, total=False):
    waivers: Mapping[str, str]
    seed: int
    corpus: PathLike
    deep: bool
    memory: int | str
    runtime: PathLike | Sequence[PathLike]


class ValidateOptions(GateOptions, total=False):
    require: Sequence[str]
    quality_tokens: int
    gpu_layers: int


class BuildOptions(ValidateOptions, total=False):
    quants: Sequence[str]
    out: PathLike
    name: str
    vocab_only: bool
    adapter_only: bool
    text_only: bool
    leave_out: Sequence[str]
    kernels: Literal["numba", "ggml"]
    imatrix: PathLike
    calibration: PathLike
    sample_calibration: bool
    rounding: Rounding
    fit: int | str
    split_size: int | str
    llama_cpp: PathLike
    llama_cpp_python: PathLike
    adopt: bool
    prune: bool
    remake: bool
    replace_source: bool


class PublishOptions(BuildOptions, total=False):
    max_disk: int | str
    private: bool
    allow_public: bool
    remove: Sequence[str]
    pr: bool
    dry_run: bool


class RepublishOptions(TypedDict, total=False):
    recipes: PathLike
    threads: int
    out: PathLike
    only: str
    runtime: PathLike | Sequence[PathLike]
    gpu_layers: int
    require: Sequence[str]
    dry_run: bool
    cluster: str
    machine_memory: int | str
    max_disk: int | str
    adopt: bool
    prune: bool
    remake: bool
    pr: bool


class AuditOptions(GateOptions, total=False):
    source: PathLike


class RepairOptions(AuditOptions, total=False):
    out: PathLike
    dry_run: bool
    publish: bool
    pr: bool
    adopt: bool
    allow_public: bool


@dataclass(frozen=True)
class Options:
    """The keywords of any command, with their defaults. `resolve` lays some of them over the recipe."""

    revision: str | None = None
    trust_remote_code: bool = False
    recipes: Path | None = None
    threads: int | None = None
    waivers: Mapping[str, str] = field(default_factory=dict)
    seed: int = 0
    corpus: Path | None = None
    deep: bool = False
    memory: int | str | None = None
    runtime: Sequence[str] = ()
    gpu_layers: int = 0
    require: Sequence[str] = ()
    quality_tokens: int | None = None
    quants: Sequence[str] = ()
    out: Path | None = None
    name: str | None = None
    base: PathLike | None = None
    chat_template: Path | None = None
    vocab_only: bool = False
    adapter_only: bool = False
    text_only: bool = False
    leave_out: Sequence[str] = ()
    kernels: Literal["numba", "ggml"] = "numba"
    imatrix: Path | None = None
    calibration: Path | None = None
    sample_calibration: bool = False
    rounding: Rounding | None = None
    fit: int | str | None = None
    split_size: int | str | None = None
    llama_cpp: Path | None = None
    llama_cpp_python: Path | None = None
    adopt: bool = False
    prune: bool = False
    remake: bool = False
    max_disk: int | None = None
    private: bool = False
    allow_public: bool = False
    remove: Sequence[str] = ()
    replace_source: bool = False
    pr: bool = False
    only: str | None = None
    dry_run: bool = False
    cluster: str | None = None
    # Unlike `memory`, it makes no verdict stale: `watch` runs on another machine.
    machine_memory: int | None = None
    source: PathLike | None = None
    publish: bool = False

    @property
    def thread_count(self) -> int:
        """Found late, since on a cluster the cores that count are the worker's."""
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        return self.threads or cores or 1


def parse_options(keywords: Mapping[str, Any], accepted: type) -> Options:
    """`accepted` is the command's own TypedDict. An empty value counts as left out."""
    known = accepted.__annotations__
    if unknown := sorted(keywords.keys() - known.keys()):
        raise UsageError(f"{unknown[0]} is not an option here.", did_you_mean(unknown[0], known).strip())
    given = {name: value for name, value in keywords.items() if value}
    for option in fields(Options):
        if option.name in given and option.type == Path | None:
            given[option.name] = Path(given[option.name])
    for name in ("require", "remove", "leave_out"):
        if isinstance(given.get(name), str):
            given[name] = (given[name],)
    if places := given.get("runtime"):
        given["runtime"] = tuple(
            map(os.fspath, [places] if isinstance(places, str | os.PathLike) else places)
        )
    for name, flag in (("max_disk", "--max-disk"), ("machine_memory", "--memory")):
        if name in given:
            given[name] = parse_size(given[name], flag)
    return Options(**given)

"""The keyword arguments of the API. Each is the command-line option of the same name."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

from ..core.errors import UsageError, did_you_mean

PathLike = str | os.PathLike[str]


class SourceOptions(TypedDict, total=False):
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


class BuildOptions(GateOptions, total=False):
    quants: Sequence[str]
    out: PathLike
    vocab_only: bool
    kernels: Literal["numba", "ggml"]
    imatrix: PathLike
    calibration: PathLike
    split_size: int | str
    llama_cpp: PathLike
    llama_cpp_python: PathLike
    adopt: bool
    prune: bool


class PublishOptions(BuildOptions, total=False):
    max_disk: int | str
    private: bool
    allow_public: bool
    pr: bool


class RepublishOptions(TypedDict, total=False):
    recipes: PathLike
    threads: int
    out: PathLike
    only: str
    dry_run: bool
    cluster: str
    max_disk: int | str
    adopt: bool
    prune: bool
    pr: bool


class AuditOptions(GateOptions, total=False):
    source: PathLike


class RepairOptions(AuditOptions, total=False):
    out: PathLike
    dry_run: bool
    publish: bool
    pr: bool


def reject_unknown(options: Mapping[str, Any], accepted: type) -> None:
    """A mistyped keyword would otherwise be ignored."""
    for name in sorted(options.keys() - accepted.__annotations__.keys()):
        raise UsageError(
            f"{name} is not an option here.", did_you_mean(name, accepted.__annotations__).strip()
        )

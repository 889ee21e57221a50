"""GGUF files at a destination that a release does not keep current."""

import re
import shlex
from collections.abc import Collection
from functools import partial

from ...core import events
from ...core.errors import SourceError, UsageError
from ...core.source import SourceFiles
from ...formats.file_names import all_shards, group_shards, is_model_file
from ...formats.header_reader import parse_header
from ...formats.manifest import Manifest
from ...hub.destination import Destination
from ..request import Request
from .artifact import wanted_artifacts
from .stored import Release


def files_to_delete(destination: Destination, old: Release | None, request: Request) -> tuple[str, ...]:
    """Those that `--remove` names, with their shards. One that is gone already is no error."""
    unlisted = _unlisted(destination, old)
    names = []
    present = destination.files.sizes if destination.files else {}
    for name in request.options.remove:
        if name in present and name not in unlisted:
            raise UsageError(
                f"{name} is part of the release, or is no GGUF file, so --remove leaves it.",
                "To drop a quant, take it out of the recipe and pass --prune.",
            )
        if name not in present:
            events.warn(f"{destination.address} has no {name} to remove.")
        names += [shard for shard in all_shards(name) if shard in unlisted]
    return tuple(dict.fromkeys(names))


def warn_of_left_behind(
    destination: Destination, going: Collection[str], manifest: Manifest, request: Request
) -> None:
    """`manifest` is the release as it now stands, and `going` are the files that it deleted."""
    files = destination.files
    if not files:
        return
    wanted = {artifact.label for artifact in wanted_artifacts(request)}
    dropped = [quant for quant in manifest.quants if quant not in wanted]
    if dropped and not request.options.quants:
        events.warn(
            f"{', '.join(dropped)} stays in {destination.address} and is kept current, although the recipe "
            "does not list it. --prune removes it."
        )
    unlisted = _unlisted(destination, Release(files, manifest)) - {*going}
    for first, *_ in group_shards(filter(is_model_file, unlisted)):
        if _is_same_model(files, first, request):
            events.warn(
                f"{destination.address} also holds {first}, which is of this model but not of this release, "
                "so "
                f"it may have an old template. Delete it with --remove {shlex.quote(first)}, or see what it "
                f"needs with `ggufpress audit {shlex.quote(destination.address)}`."
            )


def _unlisted(destination: Destination, release: Release | None) -> set[str]:
    present = destination.files.sizes if destination.files else {}
    listed = {entry.name for entry in release.manifest.files} if release else set()
    return {name for name in present if name.lower().endswith(".gguf")} - listed


def _is_same_model(files: SourceFiles, name: str, request: Request) -> bool:
    if re.match(rf"{re.escape(request.stem)}[-._]", name.rpartition("/")[2], re.IGNORECASE):
        return True
    try:
        header = parse_header(partial(files.read, name), name)
    except SourceError:
        return False
    url = str(header.get("general.base_model.0.repo_url"))
    return url.endswith(f"/{request.checkpoint.origin.id}") or _letters(
        header.get("general.name")
    ) == _letters(request.name)


def _letters(name: object) -> str:
    """llama.cpp's converter writes a name with spaces and capitals of its own."""
    return "".join(filter(str.isalnum, str(name))).lower()

"""Stage: write the projector of a model that sees or hears.

It is written before the plan, because its proof runs the very file that is published, and a fault in it
should show before hours go into calibration.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ...convert.mapping.vision import map_projector, projector_header, tower_mapping
from ...convert.quantize.write import write_files
from ...convert.script.conversion import write_projector
from ...core.errors import SourceError, UsageError
from ...formats.gguf_set import GgufSet, copy_whole
from ...formats.header import Header, string
from ...formats.mapped import MappedModel
from ...formats.report import GateError
from ..converter import find_converter
from ..release.artifact import PROJECTOR, projector_type
from ..release.provenance import descriptive_keys
from ..request import Request
from .find_work import Work


@contextmanager
def or_left_out() -> Iterator[None]:
    """A projector that cannot be made or proved stops the build. The error says how to do without it."""
    try:
        yield
    except (SourceError, UsageError, GateError) as error:
        error.advice = f"{error.advice} To build the model without its projector, pass --text-only.".strip()
        raise


def projector_name(request: Request) -> str:
    return f"mmproj-{request.stem}-{projector_type(request)}.gguf"


def copied_projector(request: Request) -> GgufSet | None:
    return request.checkpoint.companions.get(PROJECTOR.label)


def mapped_projector(request: Request) -> MappedModel | None:
    """None if only llama.cpp's converter knows this vision tower."""
    files = request.checkpoint.files
    return map_projector(files) if tower_mapping(files) else None


def expected_projector(request: Request, scratch: Path) -> Header:
    """Needs no weights."""
    with or_left_out():
        copied = copied_projector(request)
        if copied:
            copied.require_whole()
            return copied.header
        mapped = mapped_projector(request)
        if mapped:
            return _header_of(request, mapped)
        return _by_converter(request, scratch / "projector-header.gguf", header_only=True)


def make_projector(work: Work) -> Path | None:
    if PROJECTOR not in work.artifacts:
        return None
    request = work.request
    path = work.scratch / projector_name(request)
    with or_left_out():
        copied = copied_projector(request)
        if copied:
            return copy_whole(copied, path)
        mapped = mapped_projector(request)
        if not mapped:
            _by_converter(request, path, header_only=False)
            return path
        files = {path: _header_of(request, mapped)}
        threads = request.options.thread_count
        write_files(mapped, files, threads=threads, kernels="ggml", title="Writing the projector")
    return path


def _header_of(request: Request, mapped: MappedModel) -> Header:
    keys = {"general.name": string(request.name), **descriptive_keys(request)}
    return projector_header(mapped, projector_type(request), keys)


def _by_converter(request: Request, path: Path, *, header_only: bool) -> Header:
    script = find_converter(request.recipe.llama_cpp, request.runtimes[0])
    files = request.checkpoint.files
    return write_projector(
        script, files, request.stem, path, projector_type(request), header_only=header_only
    )

"""Stage: plan, write and prove a vision model's projector."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ...convert.mapping.vision import map_projector, projector_header
from ...convert.quantize.write import write_files
from ...convert.script.conversion import write_projector
from ...core.errors import SourceError, UsageError
from ...formats.header import Header, string
from ...formats.report import GateError
from ..release.provenance import descriptive_keys
from ..source import Source


@contextmanager
def or_left_out() -> Iterator[None]:
    """A projector that cannot be made or proved stops the build. The error says how to do without it."""
    try:
        yield
    except (SourceError, UsageError, GateError) as error:
        error.advice = f"{error.advice} To build the model without its vision, pass --text-only.".strip()
        raise


def projector_name(source: Source) -> str:
    return f"mmproj-{source.stem}-{source.projector_type}.gguf"


def write_projector_of(source: Source, path: Path, *, outline: bool = False) -> Header:
    """An `outline` needs no weights, and gives the header alone."""
    with or_left_out():
        if source.projector_by_script:
            return write_projector(
                source.converter(), source.files, source.stem, path, source.projector_type, outline=outline
            )
        model = map_projector(source.files)
        keys = {"general.name": string(source.name), **descriptive_keys(source)}
        header = projector_header(model, source.projector_type, keys)
        if not outline:
            source.fetch_weights(model)
            write_files(
                model,
                {path: header},
                threads=source.options.thread_count,
                kernels="ggml",
                title="Writing the projector",
            )
        return header

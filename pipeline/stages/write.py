"""Stage: put one step's files on disk, as the plan describes them.

All quants of a step are written in one pass, so each tensor of the source is read once for all of them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ...convert.lora import lora_factors, write_lora
from ...convert.quantize.write import RangeReader, Written, write_files
from ...core import events
from ...core.digests import hash_file
from ...core.files import write_file
from ...core.overlay import AdaptedFiles
from ...core.source import read_range
from ...formats.header import encode_header
from ...formats.manifest import FileEntry
from ...formats.mapped import MappedModel
from ...formats.output import write_header_only
from ...recipes.options import Options
from .calibrate import Statistics
from .find_work import Work
from .model import Model
from .plan import PlannedFile, Step
from .round import Rounded


@dataclass(frozen=True)
class WrittenStep:
    """Each of the step's files, with its size and hash."""

    entries: Mapping[Path, FileEntry]
    notes: tuple[str, ...]


def write_step(work: Work, model: Model, statistics: Statistics, rounded: Rounded, step: Step) -> WrittenStep:
    for file in step.header_only:
        assert file.header
        write_header_only(file.path, file.header)

    quants = [file for file in step.files if file.must_be_written and file.entry.role == "model"]
    written = Written({})
    if quants and model.mapped:
        written = _write_quants(model.mapped, statistics, rounded, quants, work.request.options)

    entries = {}
    for file in step.files:
        entry = file.entry
        if file.must_be_written:
            sha256 = written.sha256.get(file.path) or _write_other(work, model, file)
            entry = entry.model_copy(update={"sha256": sha256, "size": file.path.stat().st_size})
        entries[file.path] = entry
    return WrittenStep(entries, written.notes)


def _write_quants(
    mapped: MappedModel,
    statistics: Statistics,
    rounded: Rounded,
    files: Sequence[PlannedFile],
    options: Options,
) -> Written:
    headers = {}
    ready: dict[tuple[Path, str], RangeReader] = {}
    for file in files:
        assert file.header
        headers[file.path] = file.header
        for name, reader in file.copied.items():
            ready[file.path, name] = reader
    if ready:
        total = sum(len(header.tensors) for header in headers.values())
        events.note(f"Reusing the bytes of {len(ready)} of {total} tensors.")

    for place, path in rounded.items():
        ready[place] = partial(read_range, path)
    return write_files(
        mapped,
        headers,
        threads=options.thread_count,
        kernels=options.kernels,
        imatrix=statistics.matrix,
        reuse=ready,
    )


def _write_other(work: Work, model: Model, file: PlannedFile) -> str:
    """A LoRA file, or a vocabulary. Returns its hash."""
    assert file.header
    if file.entry.role == "adapter":
        source = work.request.checkpoint.files
        assert isinstance(source, AdaptedFiles) and model.mapped
        write_lora(file.path, model.mapped, file.header.metadata, lora_factors(model.mapped, source))
    else:
        write_file(file.path, encode_header(file.header))
    return hash_file(file.path)

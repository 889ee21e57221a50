"""Stage: make sure of the files' names and of the disk, and choose how the work is cut to fit it.

What would stop the build at its end stops it here, before any weight is downloaded.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import constants

from ...core import events
from ...core.errors import AccessError, UsageError
from ...core.files import free_disk, nearest_existing
from ...core.sizes import human_size
from ...formats.file_names import resolve_tag
from ...formats.report import GateError
from ...validate.quants.baseline import fits, memory_to_run
from ...validate.quants.streamed import NOTE, PROJECTOR_NOTE
from ..release.artifact import PROJECTOR, Artifact, calibration_name, imatrix_name
from ..release.destinations import require_ownership
from ..release.documents import DOCUMENTS
from .disk import Stream, plan_disk
from .find_work import Work
from .headers import Headers
from .model import Model


@dataclass(frozen=True)
class Schedule:
    """The artifacts are made in `batches` or, with a `stream`, one shard at a time.

    Each room is bytes of disk, or None where the disk sets no bound.
    """

    batches: tuple[tuple[Artifact, ...], ...] = ()
    stream: Stream | None = None
    weights_room_while_proving: int | None = None
    weights_room_while_writing: int | None = None
    notes: tuple[str, ...] = ()


def reserve(work: Work, model: Model, expected: Headers) -> Schedule:
    _require_names(work, expected)
    max_disk = work.request.options.max_disk
    disk = plan_disk(work.request, model, expected, work.scratch, gated=work.gated)
    stream = disk.stream(max_disk)
    if work.gated:
        _require_memory_to_read_back(work, model, disk.outputs)
    if stream and max_disk:
        _require_space(0, max_disk, work.scratch)
        return _shard_by_shard(work, stream)
    batches = disk.batches(max_disk)
    _require_space(disk.download, max(map(disk.peak, batches)) - disk.download, work.scratch)
    return Schedule(tuple(batches))


def _shard_by_shard(work: Work, stream: Stream) -> Schedule:
    if "loads" not in work.request.recipe.waivers:
        raise GateError(
            "The disk holds no whole quant, so none could be run before it is published.",
            f"Give it {human_size(stream.for_whole_quants, up=True)}. To send each shard alone, "
            "read back but never run, pass --waive loads:REASON.",
        )
    events.warn("The disk holds no whole model, so each shard is made and sent alone, and no quant is run.")
    notes = [NOTE]
    if PROJECTOR in work.artifacts:
        notes.append(PROJECTOR_NOTE)
    return Schedule(
        stream=stream,
        weights_room_while_proving=stream.source_room,
        weights_room_while_writing=stream.source_room_after_proof,
        notes=tuple(notes),
    )


def _require_memory_to_read_back(work: Work, model: Model, sizes: Mapping[Artifact, int]) -> None:
    """`read_back` runs a compensated file. Otherwise it would fail, after hours of calibrating."""
    memory = work.request.gate.memory
    for artifact, size in sizes.items():
        if artifact.rounding != "ggml" and not fits(model.mapped, size, memory):
            raise UsageError(
                f"{artifact.label} does not fit in the {human_size(memory)} of memory allowed, and the gate "
                "must run a compensated quant to judge it.",
                f"Give it {human_size(memory_to_run(model.mapped, size), up=True)}, or pass --rounding ggml.",
            )


def _require_names(work: Work, expected: Headers) -> None:
    request = work.request
    names: list[str] = []
    for files in expected.values():
        names += files
    _require_own_tags(names, expected)
    if any(artifact.uses_imatrix for artifact in expected):
        names.append(imatrix_name(request))
        if request.recipe.imatrix.publish_text:
            names.append(calibration_name(request))
    for update in work.updates:
        require_ownership(update.place, [*DOCUMENTS, *names], request)


def _require_own_tags(names: list[str], expected: Headers) -> None:
    """A tag matches any whole words of a name, and the first file wins: Q4_K_M-XL would stand for Q4_K_M."""
    for artifact, files in expected.items():
        found = resolve_tag(names, artifact.label)
        if artifact.mix and found not in files:
            raise UsageError(
                f"`llama-server -hf repo:{artifact.label}` would load {found}, which is another quant.",
                "Give that mix another name, for example with _ in place of - and .",
            )


def _require_space(download: int, written: int, folder: Path) -> None:
    """The Hub's cache and the build folder may lie on one device."""
    places: dict[int, Path] = {}
    needs: dict[int, int] = {}
    for place, size in ((Path(constants.HF_HUB_CACHE), download), (folder, written)):
        existing = nearest_existing(place)
        device = existing.stat().st_dev
        places[device] = existing
        needs[device] = needs.get(device, 0) + size
    for device, size in needs.items():
        free = free_disk(places[device])
        if size > free:
            raise AccessError(
                f"The build needs {human_size(size)} of disk at {places[device]}, "
                f"and {human_size(free)} is free.",
                "Free some space, move --out or HF_HOME, or publish in batches with --max-disk.",
            )

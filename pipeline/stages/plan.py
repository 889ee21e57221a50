"""Stage: decide everything that is left to decide.

The plan has each file's final header, where each of its tensors comes from, and the steps in which the files
are written, proved and staged. A step is a batch of whole quants or, on a small disk, one shard. What comes
after this stage only carries the plan out.
"""

import hashlib
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ...convert.quantize.rounding import compensated_tensors
from ...convert.quantize.write import RangeReader
from ...core.digests import digest_of, hash_file
from ...core.source import FolderFiles
from ...formats.header import Header, TensorInfo, encode_header
from ...formats.manifest import FileEntry
from ...formats.mapped import MappedModel
from ...formats.output import Output
from ...validate.definition import Stage
from ..release.artifact import Artifact
from ..release.inputs import file_inputs, verdict_inputs
from ..release.reuse import derivations, find_earlier, made_from, tensors_of
from ..release.settings import settings_of
from .calibrate import Statistics
from .disk import Stream
from .find_work import Work
from .headers import Files, FittedTypes, Headers, file_size, quant_headers
from .model import Model
from .reserve import Schedule
from .unfinished import SentShard, unfinished_folder


@dataclass(frozen=True)
class PlannedFile:
    """`entry` is what the manifest will say. It has a hash already if there is nothing to write."""

    path: Path
    entry: FileEntry
    header: Header | None = None
    # The tensors that are copied from an earlier release, by name.
    copied: Mapping[str, RangeReader] = field(default_factory=dict)
    # Of the other tensors, those that are rounded with compensation.
    compensated: Sequence[TensorInfo] = ()

    @property
    def must_be_written(self) -> bool:
        return not self.entry.sha256


@dataclass(frozen=True)
class Shard:
    """A file that is read back and sent while the other files of its quant are only headers."""

    file: PlannedFile
    quant: Output
    # Where it is noted that the shard was sent, and what an earlier run noted there.
    record: Path
    sent: SentShard | None


@dataclass(frozen=True)
class Step:
    """Its `files` are on the disk together. They are written, proved and staged, and then make room."""

    files: tuple[PlannedFile, ...]
    # The `outputs` go through these stages of the gate.
    outputs: tuple[Output, ...] = ()
    stages: tuple[Stage, ...] = ()
    # Files of the outputs that later steps write. For now, each is its header alone.
    header_only: tuple[PlannedFile, ...] = ()
    # If the outputs cannot be run, the disk that it would take.
    disk_to_run: int | None = None
    shard: Shard | None = None

    def path_of(self, artifact: Artifact) -> Path | None:
        for file in self.files:
            if file.entry.role == artifact.role:
                return file.path
        return None


@dataclass(frozen=True)
class Plan:
    steps: tuple[Step, ...]
    # All files, in the order in which the manifest lists them.
    names: tuple[str, ...]
    fitted: FittedTypes


ByArtifact = Mapping[Artifact, Sequence[PlannedFile]]


def make_plan(
    work: Work,
    model: Model,
    expected: Headers,
    schedule: Schedule,
    companions: Mapping[Artifact, Path],
    statistics: Statistics,
    fitted: FittedTypes,
) -> Plan:
    headers = dict(expected)
    if statistics.matrix or (model.mapped and model.mapped.scripted):
        # The expected headers had to do without the real matrix, or the real tensors.
        headers |= quant_headers(work.request, model, work.artifacts, statistics.matrix, fitted)

    files: dict[Artifact, list[PlannedFile]] = {}
    for artifact, own in headers.items():
        if artifact.mix and model.mapped:
            files[artifact] = _quant_files(work, model.mapped, statistics, artifact, own)
        elif artifact in companions:
            path = companions[artifact]
            entry = _entry(work, artifact, path.name, path.stat().st_size)
            files[artifact] = [PlannedFile(path, _with_hash(entry, hash_file(path)))]
        else:
            [(name, header)] = own.items()
            entry = _entry(work, artifact, name, file_size(header))
            files[artifact] = [PlannedFile(work.scratch / name, entry, header)]

    if schedule.stream and model.mapped:
        steps = _shard_steps(work, model.mapped, files, schedule.stream)
    else:
        steps = _batch_steps(files, schedule.batches)

    # The matrix needs no proof. It goes first, which frees its room.
    of_matrix = tuple(PlannedFile(path, entry) for path, entry in statistics.files.items())
    if of_matrix:
        steps.insert(0, Step(of_matrix))
    names = [file.entry.name for file in (*of_matrix, *_files_of(files, list(files)))]
    return Plan(tuple(steps), tuple(names), fitted)


def _quant_files(
    work: Work, mapped: MappedModel, statistics: Statistics, artifact: Artifact, headers: Files
) -> list[PlannedFile]:
    request = work.request
    current = derivations(mapped)
    earlier = find_earlier(work.releases, request, artifact, statistics.stored)
    folder = work.scratch
    hashes: dict[str, str] = {}
    if earlier and earlier.equals(headers, current):
        headers = earlier.headers  # They name the commit that the files were first made from.
        if isinstance(earlier.release.files, FolderFiles):
            # These very files are right, so they are proved where they stand.
            folder = earlier.release.files.folder
            hashes = {entry.name: entry.sha256 for entry in earlier.entries}

    matrix_sha256 = statistics.stored.sha256 if statistics.stored else None
    of_quant = {
        "made_from": made_from(request, artifact, matrix_sha256),
        "types": digest_of([info.type for info in tensors_of(headers)])[:16],
    }
    template = _entry(work, artifact, next(iter(headers)), 0).model_copy(update=of_quant)
    readers = earlier.readers(headers, current) if earlier else {}
    rounded_by_us: set[TensorInfo] = set()
    if artifact.rounding != "ggml":
        rounded_by_us = set(compensated_tensors(mapped, statistics.matrix, tensors_of(headers)))
    files = []
    for name, header in headers.items():
        own = {"name": name, "size": file_size(header), "weights": _weights_by_type(header)}
        entry = _with_hash(template.model_copy(update=own), hashes.get(name, ""))
        copied = {info.name: readers[info.name] for info in header.tensors if info.name in readers}
        compensated = [info for info in header.tensors if info in rounded_by_us and info.name not in copied]
        files.append(PlannedFile(folder / name, entry, header, copied, compensated))
    return files


def _batch_steps(files: ByArtifact, batches: Sequence[Sequence[Artifact]]) -> list[Step]:
    steps: list[Step] = []
    for batch in batches:
        outputs = [_output(files, artifact) for artifact in batch if artifact.role in ("model", "vocab")]
        has_quants = any(artifact.mix for artifact in batch)
        stages: list[Stage] = []
        if outputs:
            stages.append("header")
        if has_quants:
            stages.append("weights")
        if has_quants and not steps:  # Using one file as a client would is enough for a release.
            stages.append("generation")
        steps.append(Step(_files_of(files, batch), tuple(outputs), tuple(stages)))
    return steps


def _shard_steps(work: Work, mapped: MappedModel, files: ByArtifact, stream: Stream) -> list[Step]:
    """All that the headers can show is checked in the first step, before anything is uploaded."""
    quants = {artifact: _output(files, artifact) for artifact in files if artifact.mix}
    others = [artifact for artifact in files if artifact not in quants]
    first = Step(
        _files_of(files, others),
        tuple(quants.values()),
        stages=("header",),
        header_only=tuple(file for file in _files_of(files, list(quants)) if file.must_be_written),
        disk_to_run=stream.for_whole_quants,
    )
    shards = []
    for artifact, output in quants.items():
        shards += [_shard(work, mapped, artifact, output, file) for file in files[artifact]]

    # In the order of their last tensors, the shards of all quants share each download of the source.
    places = {tensor.name: place for place, tensor in enumerate(mapped.tensors)}

    def last_tensor(shard: Shard) -> int:
        assert shard.file.header
        return max((places[info.name] for info in shard.file.header.tensors), default=-1)

    shards.sort(key=last_tensor)
    return [first, *(Step((shard.file,), shard=shard) for shard in shards)]


def _shard(work: Work, mapped: MappedModel, artifact: Artifact, quant: Output, file: PlannedFile) -> Shard:
    assert file.header
    # All that decides the shard's bytes, and its verdict.
    key = digest_of(
        work.updates[0].place.address,
        file.entry.name,
        hashlib.sha256(encode_header(file.header)).hexdigest(),
        file.entry.made_from,
        derivations(mapped),
        verdict_inputs(work.request, artifact),
    )
    record = unfinished_folder(work.request) / "sent" / f"{key[:32]}.json"
    if not record.is_file():
        return Shard(file, quant, record, None)
    sent = SentShard.model_validate_json(record.read_bytes())
    return Shard(replace(file, entry=_with_hash(file.entry, sent.sha256)), quant, record, sent)


def _files_of(files: ByArtifact, artifacts: Sequence[Artifact]) -> tuple[PlannedFile, ...]:
    chosen: list[PlannedFile] = []
    for artifact in artifacts:
        chosen += files[artifact]
    return tuple(chosen)


def _output(files: ByArtifact, artifact: Artifact) -> Output:
    return Output(artifact.label, tuple(file.path for file in files[artifact]))


def _entry(work: Work, artifact: Artifact, name: str, size: int) -> FileEntry:
    request = work.request
    how_made = {"inputs": file_inputs(request, artifact), "settings": settings_of(request, artifact)}
    return artifact.entry(name, size, "").model_copy(update=how_made)


def _with_hash(entry: FileEntry, sha256: str) -> FileEntry:
    return entry.model_copy(update={"sha256": sha256})


def _weights_by_type(header: Header) -> dict[str, int]:
    counts: Counter[str] = Counter()
    for tensor in header.tensors:
        counts[tensor.type] += math.prod(tensor.shape)
    return dict(counts)

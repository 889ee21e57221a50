"""Stage: put one batch of artifacts on disk, with as little work as earlier releases allow."""

import math
from collections import Counter
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from ...convert.checkpoint.adapter import AdaptedFiles
from ...convert.lora import lora_factors, write_lora
from ...convert.quantize.rounding import compensated_tensors, round_tensors, rounded_path
from ...convert.quantize.write import RangeReader, Written, write_files
from ...core import events
from ...core.digests import digest_of, hash_file
from ...core.files import write_file
from ...core.source import FolderFiles, read_range
from ...formats.header import Header, TensorInfo, encode_header
from ...formats.manifest import FileEntry
from ...formats.mapped import MappedModel
from ...formats.output import Output
from ...formats.quants import ROUNDING_KEY
from ..release.artifact import LORA, PROJECTOR, VOCABULARY, Artifact
from ..release.inputs import file_inputs
from ..release.reuse import derivations, find_earlier, quant_basis
from ..release.settings import settings_of
from .calibrate import StoredMatrix
from .download import download_weights
from .find_work import Work
from .plan import Files, Plan, plan_artifacts


@dataclass(frozen=True)
class Batch:
    """A file that is not in the scratch folder was already right where it stands."""

    files: Mapping[Path, FileEntry]
    outputs: tuple[Output, ...]
    notes: tuple[str, ...] = ()
    projector: Path | None = None
    lora: Path | None = None


@dataclass(frozen=True)
class Quant:
    """One quant's files. Either they stand in `folder` with these `digests`, or they are to be written."""

    basis: str
    folder: Path
    headers: Files
    digests: Mapping[str, str] = field(default_factory=dict)
    reusable: Mapping[TensorInfo, RangeReader] = field(default_factory=dict)


def write_batch(
    plan: Plan,
    work: Work,
    model: MappedModel | None,
    matrix: StoredMatrix | None,
    artifacts: Sequence[Artifact],
) -> Batch:
    if not model:
        [(name, header)] = plan.files[VOCABULARY].items()
        path = work.scratch / name
        write_file(path, encode_header(header))
        return Batch(
            {path: _entry(plan, VOCABULARY, path, hash_file(path))}, (Output(VOCABULARY.label, (path,)),)
        )
    quants = find_quants(plan, work, model, matrix, artifacts)
    written = write_quants(plan, model, matrix, [quant for quant in quants.values() if not quant.digests])
    files, outputs, projector = {}, [], None
    for artifact, quant in quants.items():
        outputs.append(Output(artifact.label, tuple(quant.folder / name for name in quant.headers)))
        for path in outputs[-1].paths:
            sha256 = quant.digests.get(path.name) or written.sha256[path]
            files[path] = quant_entry(plan, artifact, quant, path.name, sha256)
    if PROJECTOR in artifacts:
        [projector] = (work.scratch / name for name in plan.files[PROJECTOR])
        files[projector] = _entry(plan, PROJECTOR, projector, hash_file(projector))
    lora = None
    if LORA in artifacts:
        assert isinstance(plan.source.files, AdaptedFiles)
        plan.source.fetch_weights(model)
        [(name, header)] = plan.files[LORA].items()
        write_lora(
            lora := work.scratch / name, model, header.metadata, lora_factors(model, plan.source.files)
        )
        files[lora] = _entry(plan, LORA, lora, hash_file(lora))
    return Batch(files, tuple(outputs), written.notes, projector, lora)


def find_quants(
    plan: Plan, work: Work, model: MappedModel, matrix: StoredMatrix | None, artifacts: Sequence[Artifact]
) -> dict[Artifact, Quant]:
    planned = {artifact: plan.files[artifact] for artifact in artifacts if artifact.mix}
    if matrix or plan.scripted:  # The plan had to do without the real matrix, or the real tensors.
        planned = plan_artifacts(plan, model, list(planned), matrix.matrix if matrix else None)
    return {each: _find_bytes(work, model, matrix, each, files) for each, files in planned.items()}


def quant_entry(plan: Plan, artifact: Artifact, quant: Quant, name: str, sha256: str) -> FileEntry:
    types = digest_of([tensor.type for header in quant.headers.values() for tensor in header.tensors])
    entry = _entry(plan, artifact, quant.folder / name, sha256, quant.basis)
    return entry.model_copy(update={"types": types[:16], "weights": _weights_by_type(quant.headers[name])})


def _find_bytes(
    work: Work, model: MappedModel, matrix: StoredMatrix | None, artifact: Artifact, files: Files
) -> Quant:
    source, current = work.source, derivations(model)
    basis = quant_basis(source, artifact, matrix.sha256 if matrix else None)
    earlier = find_earlier(
        work.releases, artifact.label, matrix.bases(source, artifact) if matrix else [basis]
    )
    if not earlier:
        return Quant(basis, work.scratch, files)
    if earlier.equals(files, current):
        files = dict(earlier.headers)  # They name the commit that the files were first made from.
        if isinstance(place := earlier.release.files, FolderFiles):
            return Quant(basis, place.folder, files, {entry.name: entry.sha256 for entry in earlier.entries})
    return Quant(basis, work.scratch, files, reusable=earlier.tensors(current))


def write_quants(
    plan: Plan, model: MappedModel, matrix: StoredMatrix | None, quants: Sequence[Quant]
) -> Written:
    headers, reuse = {}, {}
    for quant in quants:
        for name, header in quant.headers.items():
            headers[quant.folder / name] = header
            for tensor in header.tensors:
                if read := quant.reusable.get(replace(tensor, offset=0)):
                    reuse[quant.folder / name, tensor.name] = read
    if not headers:
        return Written({})
    total = sum(len(header.tensors) for header in headers.values())
    if reuse:
        events.note(f"Reusing the bytes of {len(reuse)} of {total} tensors.")
    if len(reuse) < total:
        download_weights(plan, model)
    rounded = _compensated(plan, model, matrix, quants, reuse.keys()) if matrix else {}
    options, imatrix = plan.source.options, matrix.matrix if matrix else None
    written = write_files(
        model,
        headers,
        threads=options.thread_count,
        kernels=options.kernels,
        imatrix=imatrix,
        reuse=reuse | {place: partial(read_range, path) for place, path in rounded.items()},
    )
    for path in set(rounded.values()):
        path.unlink()
    return written


def _compensated(
    plan: Plan,
    model: MappedModel,
    matrix: StoredMatrix,
    quants: Sequence[Quant],
    existing: Container[tuple[Path, str]],
) -> dict[tuple[Path, str], Path]:
    """For each file and tensor that is to be rounded with compensation, where its bytes now are."""
    wanted = {
        (quant.folder / name, info.name): info
        for quant in quants
        if any(header.get(ROUNDING_KEY) for header in quant.headers.values())
        for name, header in quant.headers.items()
        for info in compensated_tensors(model, matrix.matrix, header.tensors)
        if (quant.folder / name, info.name) not in existing
    }
    if not wanted:
        return {}
    moments, options = matrix.moments(), plan.source.options
    round_tensors(
        model, wanted.values(), matrix.matrix, moments, threads=options.thread_count, kernels=options.kernels
    )
    return {place: rounded_path(moments.folder, info) for place, info in wanted.items()}


def _weights_by_type(header: Header) -> dict[str, int]:
    counts: Counter[str] = Counter()
    for tensor in header.tensors:
        counts[tensor.type] += math.prod(tensor.shape)
    return dict(counts)


def _entry(plan: Plan, artifact: Artifact, path: Path, sha256: str, basis: str | None = None) -> FileEntry:
    made_from = {"inputs": file_inputs(plan.source, artifact), "settings": settings_of(plan.source, artifact)}
    return artifact.entry(path.name, path.stat().st_size, sha256, basis).model_copy(update=made_from)

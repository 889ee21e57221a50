"""Stage: write, read back and send one shard at a time, where the disk holds no whole model."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from ...convert.quantize.write import Written
from ...core import events
from ...core.digests import digest_of
from ...core.files import scratch_folder, write_atomically
from ...core.sizes import human_size
from ...core.source import read_range
from ...formats.header import encode_header
from ...formats.manifest import FileEntry
from ...formats.mapped import MappedModel
from ...formats.output import Output, write_hollow
from ...formats.report import Check, GateError, Record, Report
from ...hub.destination import changed_after_gate
from ...validate.quants.streamed import (
    NOTE,
    PROJECTOR_NOTE,
    checks_not_run,
    read_back_of_all,
    read_back_shard,
)
from ..release.artifact import PROJECTOR, Artifact
from ..release.contents import admit
from ..release.inputs import file_inputs, verdict_inputs
from ..release.reuse import derivations
from .calibrate import UNFINISHED, StoredMatrix
from .commit import stage
from .disk import Stream, missing_weights
from .find_work import Work
from .plan import Plan
from .prove import add_checks, prove_files
from .write import Quant, find_quants, quant_entry, write_batch, write_quants

# In the build folder, the shards that have been sent but not yet committed.
SENT = "sent"


class SentShard(Record):
    sha256: str
    read_back: Check
    notes: tuple[str, ...]


@contextmanager
def proving_within(plan: Plan, work: Work, stream: Stream | None) -> Iterator[Plan]:
    """The plan to go on with. With a `stream`, the proofs get their share of the disk."""
    if not stream:
        yield plan
        return
    if "loads" not in plan.source.recipe.waivers:
        raise GateError(
            "The disk holds no whole quant, so none could be run before it is published.",
            f"Give it {human_size(stream.for_whole_quants, up=True)}. To send each shard alone, "
            "read back but never run, pass --waive loads:REASON.",
        )
    events.warn("The disk holds no whole model, so each shard is made and sent alone, and no quant is run.")
    notes = (*plan.notes, NOTE, *([PROJECTOR_NOTE] if PROJECTOR in plan.files else []))
    with _weights_in_turns(plan, work, stream.source_room):
        yield replace(plan, subject=replace(plan.subject, proof_disk=stream.proof_room), notes=notes)


@contextmanager
def _weights_in_turns(plan: Plan, work: Work, room: int) -> Iterator[None]:
    """The source's weight files come and go as they are read."""
    wanted = missing_weights(plan)
    with ExitStack() as stack:
        folder = stack.enter_context(scratch_folder(work.scratch))
        for repository in {id(files): files for files, _ in wanted}.values():
            names = [name for files, name in wanted if files is repository]
            stack.enter_context(repository.streaming(names, folder, room))
        yield


def stream_files(
    plan: Plan, work: Work, model: MappedModel, matrix: StoredMatrix | None, report: Report, stream: Stream
) -> tuple[tuple[FileEntry, ...], Report]:
    """What was staged, and the report. All that the headers can show is checked before the first upload."""
    quants = find_quants(plan, work, model, matrix, list(plan.files))
    paths = {
        artifact: tuple(quant.folder / name for name in quant.headers) for artifact, quant in quants.items()
    }
    for quant in quants.values():
        for name, header in quant.headers.items():
            if not quant.digests:
                write_hollow(quant.folder / name, header)
    outputs = [Output(artifact.label, own) for artifact, own in paths.items()]
    extras = write_batch(plan, work, model, matrix, [each for each in plan.files if not each.mix])
    report = prove_files(plan, work, model, replace(extras, outputs=tuple(outputs)), report, hollow=True)
    skipped = checks_not_run(
        replace(plan.subject, model=model).with_outputs(outputs), stream.for_whole_quants
    )
    report = add_checks(report, work, skipped)
    staged = list(stage(work, extras.files))

    shards: dict[str, SentShard] = {}
    with _weights_in_turns(plan, work, stream.source_room_after_proof):
        for artifact, name in _in_source_order(model, quants):
            quant = quants[artifact]
            shards[name] = _send(plan, work, model, matrix, artifact, quant, name, report)
            staged.append(quant_entry(plan, artifact, quant, name, shards[name].sha256))

    notes = (*report.notes, *(note for shard in shards.values() for note in shard.notes))
    report = report.model_copy(update={"notes": tuple(dict.fromkeys(notes))})
    checks = [read_back_of_all(each, [shards[name].read_back for name in each.names]) for each in outputs]
    order = [name for files in plan.files.values() for name in files]
    return tuple(sorted(staged, key=lambda entry: order.index(entry.name))), add_checks(report, work, checks)


def _in_source_order(model: MappedModel, quants: Mapping[Artifact, Quant]) -> list[tuple[Artifact, str]]:
    """The shards of all quants by their last tensors, so that they share each download of the source."""
    places = {tensor.name: place for place, tensor in enumerate(model.tensors)}
    ends = {}
    for artifact, quant in quants.items():
        for name, header in quant.headers.items():
            ends[artifact, name] = max((places[tensor.name] for tensor in header.tensors), default=-1)
    return sorted(ends, key=ends.__getitem__)


def _send(
    plan: Plan,
    work: Work,
    model: MappedModel,
    matrix: StoredMatrix | None,
    artifact: Artifact,
    quant: Quant,
    name: str,
    report: Report,
) -> SentShard:
    place, path, header = work.updates[0].place, quant.folder / name, quant.headers[name]
    encoded = encode_header(header)
    # All that decides the shard's bytes, and its verdict.
    key = digest_of(
        place.address,
        name,
        hashlib.sha256(encoded).hexdigest(),
        quant.basis,
        derivations(model),
        file_inputs(plan.source, artifact),
        verdict_inputs(plan.source, artifact),
    )
    record = plan.source.out / UNFINISHED / SENT / f"{key[:32]}.json"
    if record.is_file():
        shard = SentShard.model_validate_json(record.read_bytes())
        place.stage_again(name, len(encoded) + header.data_size, shard.sha256)
        events.note(f"{name} was sent by an earlier run.")
        return shard

    written = Written({path: quant.digests.get(name, "")})
    if not quant.digests:
        written = write_quants(plan, model, matrix, [replace(quant, headers={name: header})])
    output = Output(artifact.label, tuple(quant.folder / each for each in quant.headers))
    check = read_back_shard(replace(plan.subject, model=model), output, path)
    if read_range(path, 0, len(encoded)) != encoded:
        raise changed_after_gate(path)
    add_checks(report, work, [check])
    shard = SentShard(sha256=written.sha256[path], read_back=check, notes=written.notes)
    admit([artifact.entry(name, path.stat().st_size, shard.sha256)], plan.source)
    place.stage(name, path, shard.sha256, spent=not quant.digests)
    if place.outlasts_run(name):
        write_atomically(record, shard.model_dump_json().encode())
    if not quant.digests:
        write_hollow(path, header)
    return shard

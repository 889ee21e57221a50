"""Stage: hand one step's files, which have passed the gate, to the build folder or the destination.

Nobody sees them there until the commit. They leave the scratch folder, which makes room for the next step.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from ...core import events
from ...core.background import in_background
from ...core.files import write_atomically
from ...formats.manifest import FileEntry
from ...formats.output import write_header_only
from ...formats.report import Report
from ...validate.quants.streamed import result_of_shard
from ..release.contents import admit
from .find_work import Work
from .plan import Shard, Step
from .unfinished import SentShard
from .write import WrittenStep


@contextmanager
def uploading_meanwhile(work: Work, step: Step, written: WrittenStep) -> Iterator[None]:
    """While the gate runs in the block, the step's quants travel to the Hub. Only a commit shows them."""
    publication = work.publication
    if not publication or not publication.place.repo or "weights" not in step.stages:
        yield
        return
    wanted = {artifact.label for artifact in publication.stale.redo}
    has_failed = threading.Event()

    def upload() -> None:
        for path, entry in written.entries.items():
            if entry.role == "model" and entry.quant in wanted and not has_failed.is_set():
                publication.place.send_ahead(entry.name, path)

    uploaded = in_background(upload, threads=2)
    try:
        yield
    except BaseException:
        has_failed.set()
        raise
    uploaded()


def stage_step(work: Work, step: Step, written: WrittenStep, report: Report) -> list[FileEntry]:
    place = work.updates[0].place
    admit(written.entries.values(), work.request)
    for path, entry in written.entries.items():
        if step.shard and step.shard.sent:
            place.stage_again(entry.name, entry.size, entry.sha256)
            events.note(f"{entry.name} was sent by an earlier run.")
            continue
        place.stage(entry.name, path, entry.sha256, move=path.parent == work.scratch)
        if step.shard:
            _note_as_sent(work, step.shard, written, report)
    return list(written.entries.values())


def _note_as_sent(work: Work, shard: Shard, written: WrittenStep, report: Report) -> None:
    """So that a killed run goes on after this shard, and the next shard finds its header beside it."""
    file = shard.file
    if work.updates[0].place.outlasts_run(file.entry.name):
        sent = SentShard(
            sha256=written.entries[file.path].sha256,
            read_back=result_of_shard(report.checks, file.entry.name),
            notes=written.notes,
        )
        write_atomically(shard.record, sent.model_dump_json().encode())
    if file.must_be_written:
        assert file.header
        write_header_only(file.path, file.header)

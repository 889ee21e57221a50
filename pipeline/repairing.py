"""`repair`: the same tensors under a corrected header, for a file, a folder or a repository."""

import os
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from ..core import events
from ..core.digests import hash_file
from ..core.errors import SourceError, UsageError, system_errors_explained
from ..core.files import scratch_folder
from ..core.source import FolderFiles
from ..formats.header import Metadata
from ..formats.header_changes import key_changes
from ..formats.header_reader import read_header
from ..formats.manifest import read_manifest
from ..formats.outcomes import Repair, RepairedFile
from ..formats.output import Output
from ..formats.report import Check, Report
from ..hub.destination import Destination
from ..hub.files import open_repository
from ..hub.folder_destination import open_folder
from ..hub.hub_destination import HubDestination
from ..hub.repair_note import with_repair_note
from ..hub.source_card import README
from ..validate.gate import not_run
from .diagnosis import Examiner, Examiners, failures
from .options import PathLike, RepairOptions, reject_unknown
from .publishing import hub_repo
from .shelves import Shelved, at_path, on_shelf
from .transplant import transplant
from .verdicts import make_report, require_pass, with_unreached

UNJUDGED = "The weights were not judged: a repair keeps every tensor byte as it was."


@system_errors_explained()
def repair(target: PathLike, **options: Unpack[RepairOptions]) -> Repair:
    """Write mended files to `out`, or with `publish` put them in the target's own place, in one commit."""
    reject_unknown(options, RepairOptions)
    target, dry_run = os.fspath(target), bool(options.get("dry_run"))
    with ExitStack() as stack:
        shelf, destination = _open(stack, target, options)
        scratch = stack.enter_context(scratch_folder(_scratch_parent(target, options)))
        examiners = stack.enter_context(closing(Examiners(options, scratch)))
        # A single file was asked for by name, so it reaches --out even if it is sound.
        always = Path(target).is_file() and not options.get("publish")
        files = [
            _repair_one(shelved, examiners, destination, scratch, always=always)
            for shelved in map(replace, shelf)  # Copies, so that each file's headers are let go in turn.
            if _is_model(shelved)
        ]
        if not files:
            raise UsageError(
                f"{target} holds no GGUF model.", "Name a GGUF file, or a place that holds some."
            )
        repaired = [file for file in files if file.status == "repaired"]
        if dry_run or not destination or not any(file.report for file in files):
            return Repair(files=tuple(files))
        if options.get("publish") and (held := destination.files):
            readme = held.read(README) if README in held.sizes else b""
            destination.stage_bytes(README, with_repair_note(readme, repaired))
        return Repair(
            files=tuple(files), url=destination.commit(f"Repair the headers of {len(repaired)} GGUF files")
        )


def _open(stack: ExitStack, target: str, options: RepairOptions) -> tuple[list[Shelved], Destination | None]:
    repo, out, publish = hub_repo(target), options.get("out"), options.get("publish")
    if not (out or publish or options.get("dry_run")):
        raise UsageError(
            "There is nowhere to put the repaired files.", "Pass --out DIR, --publish or --dry-run."
        )
    home = None if repo else Path(target) if Path(target).is_dir() else Path(target).parent
    if out and home and not publish and home.resolve() == Path(out).resolve():
        raise UsageError(
            "--out is where the originals are.", "Name another folder, or pass --publish to replace them."
        )
    destination: Destination | None = None
    if repo:
        destination = HubDestination(repo, pull_request=bool(options.get("pr")))
        shelf = list(on_shelf(destination.files or open_repository(repo), f"hf://{repo}"))
    else:
        destination = stack.enter_context(open_folder(home)) if publish and home and home.is_dir() else None
        shelf = list(at_path(Path(target)))
    if options.get("dry_run"):
        return shelf, None
    if not publish:
        destination = stack.enter_context(open_folder(Path(out or "")))
    elif any(map(_in_manifest, shelf)):
        raise UsageError(
            f"ggufpress published {target}.", "Run `ggufpress publish`, which keeps its manifest true."
        )
    assert destination
    destination.prove_access()
    return shelf, destination


def _in_manifest(shelved: Shelved) -> bool:
    manifest = read_manifest(shelved.files)
    return bool(manifest and any(entry.name in shelved.names for entry in manifest.files))


def _scratch_parent(target: str, options: RepairOptions) -> Path | None:
    """Beside where the file is going, since the system's temporary folder is often small."""
    if options.get("dry_run"):
        return None
    return Path(options.get("out") or (target if Path(target).is_dir() else "."))


def _is_model(shelved: Shelved) -> bool:
    try:
        return shelved.is_model
    except SourceError:
        return True  # Its damage is reported with the others.


def _repair_one(
    shelved: Shelved, examiners: Examiners, destination: Destination | None, scratch: Path, *, always: bool
) -> RepairedFile:
    name = shelved.names[0]
    try:
        shelved.require_whole()
    except SourceError as damage:
        if always:
            raise
        return RepairedFile(path=name, status="unrepairable", reason=damage.cause)
    examiner, header = examiners.of(examiners.source_of(shelved)), shelved.headers[0]
    findings = failures(examiner.judge(shelved.headers, shelved.names))
    mended = examiner.mend(header, findings) if findings else header.metadata
    if obstacle := examiner.obstacle(shelved, findings, mended):
        return RepairedFile(path=name, status="unrepairable", reason=f"{obstacle} Convert the model again.")
    changes = key_changes(header.metadata, mended)
    report = (
        _write(shelved, mended, examiner, destination, scratch, always)
        if destination and (changes or always)
        else None
    )
    if not changes:
        return RepairedFile(path=name, status="unchanged", reason="Nothing is at fault.", report=report)
    return RepairedFile(
        path=name, status="repaired" if report else "would_repair", changes=changes, report=report
    )


def _write(
    shelved: Shelved,
    mended: Metadata,
    examiner: Examiner,
    destination: Destination,
    scratch: Path,
    whole_set: bool,
) -> Report:
    with scratch_folder(scratch) as folder:
        paths = tuple(folder / Path(name).name for name in shelved.names)
        checks = [transplant(shelved, mended, paths[0])]
        checks += examiner.judge([read_header(paths[0]), *shelved.headers[1:]], shelved.names)
        checks += _loads(shelved, paths, examiner)
        job, gate = examiner.job, examiner.gate
        report = make_report(job.origin.id, shelved.names[:1], with_unreached(checks, UNJUDGED), gate.notes)
        require_pass(report)
        destination.stage(shelved.names[0], paths[0], hash_file(paths[0]), spent=True)
        for name in shelved.names[1:] if whole_set else ():
            destination.stage(name, shelved.files.fetch(name), shelved.files.digest(name))
    events.note(f"{shelved.names[0]} passed the gate.")
    return report


def _loads(shelved: Shelved, paths: Sequence[Path], examiner: Examiner) -> list[Check]:
    if not any(header.tensors for header in shelved.headers):
        return not_run(["loads"], "The file has no tensors.")
    if paths[1:] and not isinstance(shelved.files, FolderFiles):
        return not_run(["loads"], "The other shards were not downloaded.")
    for name, path in zip(shelved.names[1:], paths[1:], strict=True):
        path.symlink_to(shelved.files.fetch(name))
    checks = examiner.gate.judge_outputs(
        None, shelved.headers[0].metadata, [Output("repaired", tuple(paths))]
    )
    return [check for check in checks if check.name == "loads"]

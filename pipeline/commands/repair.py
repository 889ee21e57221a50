"""`repair`: the same tensors under a corrected header, for a file, a folder or a repository."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...core import events
from ...core.digests import hash_file
from ...core.errors import SourceError, UsageError, system_errors_explained
from ...core.files import scratch_folder
from ...core.source import FolderFiles
from ...formats.header import Metadata
from ...formats.header_changes import key_changes
from ...formats.header_reader import read_header
from ...formats.manifest import read_manifest
from ...formats.outcomes import Repair, RepairedFile
from ...formats.output import Output
from ...formats.report import Check, Report, not_run
from ...formats.source_card import README
from ...hub.destination import Destination
from ...hub.files import open_repository
from ...hub.folder_destination import open_folder
from ...hub.hub_destination import HubDestination
from ...hub.repair_note import with_repair_note
from ...recipes.options import Options, PathLike, parse_options
from ...runtime.choice import using
from ...validate.gate import make_report, require_pass, run_checks, with_unreached
from ..existing.diagnosis import Auditor, Auditors, failures
from ..existing.files import ExistingFile, gguf_files_at, gguf_files_in
from ..existing.new_header import write_with_header
from ..release.destinations import hub_repo
from ..release.readers import require_consent
from ..request import Request

UNJUDGED = "The weights were not judged: a repair keeps every tensor byte as it was."


@system_errors_explained()
def repair(target: PathLike, **options: Any) -> Repair:
    """Write repaired files to `out`, or with `publish` put them in the target's own place, in one commit."""
    return _repair(os.fspath(target), parse_options(options, "repair"))


def _repair(target: str, options: Options) -> Repair:
    with ExitStack() as stack:
        found, destination = _open(stack, target, options)
        scratch = stack.enter_context(scratch_folder(_scratch_parent(target, options)))
        auditors = stack.enter_context(closing(Auditors(options, scratch)))
        stack.enter_context(using(auditors.runtime))
        # A single file was asked for by name, so it reaches --out even if it is sound.
        always = Path(target).is_file() and not options.publish
        files = [
            _repair_one(file, auditors, destination, scratch, always=always)
            for file in map(replace, found)  # Copies, so that each file's headers are let go in turn.
            if _is_model(file)
        ]
        if not files:
            raise UsageError(
                f"{target} holds no GGUF model.", "Name a GGUF file, or a place that holds some."
            )
        repaired = [file for file in files if file.status == "repaired"]
        if not destination or not any(file.report for file in files):
            return Repair(files=tuple(files))
        held = destination.files
        if options.publish and held:
            readme = held.read(README) if README in held.sizes else b""
            destination.stage_bytes(README, with_repair_note(readme, repaired))
        return Repair(
            files=tuple(files), url=destination.commit(f"Repair the headers of {len(repaired)} GGUF files")
        )


def _open(stack: ExitStack, target: str, options: Options) -> tuple[list[ExistingFile], Destination | None]:
    repo = hub_repo(target)
    out = options.out
    publish = options.publish
    if not (out or publish or options.dry_run):
        raise UsageError(
            "There is nowhere to put the repaired files.", "Pass --out DIR, --publish or --dry-run."
        )
    home = None
    if not repo:
        home = Path(target) if Path(target).is_dir() else Path(target).parent
    if out and home and not publish and home.resolve() == Path(out).resolve():
        raise UsageError(
            "--out is where the originals are.", "Name another folder, or pass --publish to replace them."
        )
    destination: Destination | None = None
    if repo:
        destination = HubDestination(repo, pull_request=options.pr)
        found = list(gguf_files_in(destination.files or open_repository(repo), f"hf://{repo}"))
    else:
        destination = stack.enter_context(open_folder(home)) if publish and home and home.is_dir() else None
        found = list(gguf_files_at(Path(target)))
    if options.dry_run:
        return found, None
    if not publish:
        destination = stack.enter_context(open_folder(Path(out or "")))
    elif any(map(_in_manifest, found)):
        raise UsageError(
            f"ggufpress published {target}.", "Run `ggufpress publish`, which keeps its manifest true."
        )
    assert destination
    destination.prove_access()
    return found, destination


def _in_manifest(file: ExistingFile) -> bool:
    manifest = read_manifest(file.files)
    return bool(manifest and any(entry.name in file.names for entry in manifest.files))


def _scratch_parent(target: str, options: Options) -> Path | None:
    """Beside where the file is going, since the system's temporary folder is often small."""
    if options.dry_run:
        return None
    return Path(options.out or (target if Path(target).is_dir() else "."))


def _is_model(file: ExistingFile) -> bool:
    try:
        return file.is_model
    except SourceError:
        return True  # Its damage is reported with the others.


def _repair_one(
    file: ExistingFile, auditors: Auditors, destination: Destination | None, scratch: Path, *, always: bool
) -> RepairedFile:
    name = file.names[0]
    try:
        file.require_whole()
    except SourceError as damage:
        if always:
            raise
        return RepairedFile(path=name, status="unrepairable", reason=damage.cause)
    auditor = auditors.of(auditors.source_of(file))
    header = file.headers[0]
    findings = failures(auditor.judge(file.headers, file.names))
    repaired = auditor.repaired_keys(header, findings) if findings else header.metadata
    obstacle = auditor.obstacle(file, findings, repaired)
    if obstacle:
        return RepairedFile(path=name, status="unrepairable", reason=f"{obstacle} Convert the model again.")
    changes = key_changes(header.metadata, repaired)
    report = (
        _write(file, repaired, auditor, destination, scratch, always)
        if destination and (changes or always)
        else None
    )
    if not changes:
        return RepairedFile(path=name, status="unchanged", reason="Nothing is at fault.", report=report)
    return RepairedFile(
        path=name, status="repaired" if report else "would_repair", changes=changes, report=report
    )


def _write(
    file: ExistingFile,
    repaired: Metadata,
    auditor: Auditor,
    destination: Destination,
    scratch: Path,
    whole_set: bool,
) -> Report:
    with scratch_folder(scratch) as folder:
        paths = tuple(folder / Path(name).name for name in file.names)
        checks = [write_with_header(file, repaired, paths[0])]
        checks += auditor.judge([read_header(paths[0]), *file.headers[1:]], file.names)
        checks += _loads(file, paths, auditor)
        listed = with_unreached(checks, UNJUDGED)
        report = make_report(auditor.request.checkpoint.origin.id, file.names[:1], listed, auditor.text.notes)
        require_pass(report)
        # The file's own repository already shows the model. What is new there is the source's header.
        require_consent(destination, auditor.request, gated_too=False)
        if not auditor.request.options.publish:
            digests = {name: file.files.digest(name) for name in file.names[1:] if whole_set}
            _require_free_names(destination, {file.names[0]: hash_file(paths[0]), **digests}, auditor.request)
        destination.stage(file.names[0], paths[0], hash_file(paths[0]), move=True)
        for name in file.names[1:] if whole_set else ():
            destination.stage(name, file.files.fetch(name), file.files.digest(name))
    events.note(f"{file.names[0]} passed the gate.")
    return report


def _require_free_names(destination: Destination, digests: Mapping[str, str], request: Request) -> None:
    """`--out` may already hold these very bytes, from an earlier run, but no other file of their names."""
    held = destination.files
    taken = [name for name in digests if held and name in held.sizes and held.digest(name) != digests[name]]
    if not held or not taken:
        return
    manifest = read_manifest(held)
    if manifest and any(entry.name in taken for entry in manifest.files):
        raise UsageError(
            f"{destination.address} holds a release with {taken[0]}.", "Give --out another folder."
        )
    if not request.options.adopt:
        raise UsageError(
            f"{destination.address} already holds another {taken[0]}.",
            "Give --out another folder, or pass --adopt to replace it.",
        )


def _loads(file: ExistingFile, paths: Sequence[Path], auditor: Auditor) -> list[Check]:
    if not any(header.tensors for header in file.headers):
        return [not_run("loads", "The file has no tensors.")]
    if paths[1:] and not isinstance(file.files, FolderFiles):
        return [not_run("loads", "The other shards were not downloaded.")]
    for name, path in zip(file.names[1:], paths[1:], strict=True):
        path.symlink_to(file.files.fetch(name))
    checks = run_checks(auditor.subject.with_built(outputs=[Output("repaired", tuple(paths))]), ["weights"])
    return [check for check in checks if check.name == "loads"]

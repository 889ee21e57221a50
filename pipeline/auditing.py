"""`audit`: judge published files from their headers, and advise."""

import os
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Unpack, get_args

from pydantic import ValidationError

from ..core import events
from ..core.digests import digest_of
from ..core.errors import GgufpressError, SourceError, UsageError, system_errors_explained
from ..core.files import cache_folder, scratch_folder, write_atomically
from ..formats.manifest import encode_record
from ..formats.outcomes import Advice, Audit, AuditedFile
from ..formats.report import Record
from ..hub.files import open_repository
from ..hub.source_card import read_source_card
from .diagnosis import Examiners, rank
from .job import find
from .options import AuditOptions, PathLike, reject_unknown
from .shelves import Shelved, at_path, on_shelf, repositories


class _Remembered(Record):
    fingerprint: str
    source: str
    file: AuditedFile


@system_errors_explained()
def audit(*targets: PathLike, **options: Unpack[AuditOptions]) -> Audit:
    """A target is a GGUF file, a folder, `hf://owner/repo` or `hf://owner`. Files come worst first."""
    reject_unknown(options, AuditOptions)
    if source := options.get("source"):
        find(source, options)  # A mistyped source is the user's error, not each file's.
    with scratch_folder() as scratch, closing(Examiners(options, scratch)) as examiners:
        found = _gather([os.fspath(target) for target in targets])
        rows = [
            item if isinstance(item, AuditedFile) else _audit_one(item, examiners, options) for item in found
        ]
    if not any(rows):
        raise UsageError(
            "No GGUF model was found.", "Name a GGUF file, or a folder or repository that holds some."
        )
    return Audit(files=tuple(sorted(filter(None, rows), key=_severity)))


def _gather(targets: Sequence[str]) -> Iterator[Shelved | AuditedFile]:
    for target in targets:
        repos = repositories(target)
        if repos is None:
            yield from at_path(Path(target))
        for repo in repos or ():
            try:
                yield from on_shelf(open_repository(repo), f"hf://{repo}")
            except GgufpressError as error:
                if len(targets) == 1 and len(repos or ()) == 1:
                    raise
                yield AuditedFile(path=f"hf://{repo}", advice="unknown", reason=error.cause)


def _audit_one(shelved: Shelved, examiners: Examiners, options: AuditOptions) -> AuditedFile | None:
    row = AuditedFile(path=shelved.path, advice="unknown", reason="", shards=len(shelved.names))
    try:
        named = str(options.get("source") or read_source_card(shelved.files).base_model)
        memo = cache_folder() / "audit" / digest_of(shelved.path, shelved.identity, named)
        with suppress(OSError, ValidationError):
            known = _Remembered.model_validate_json(memo.read_bytes())
            if examiners.of(known.source).fingerprint == known.fingerprint:
                return known.file
        try:
            if not shelved.is_model:
                return None
            shelved.require_whole()
        except SourceError as damage:
            return row.model_copy(update={"advice": "reconvert", "reason": damage.cause})
        source = examiners.source_of(shelved)
        row, examiner = row.model_copy(update={"source": source}), examiners.of(source)
        with events.step(f"Auditing {shelved.path}"):
            row = row.model_copy(update=vars(examiner.diagnose(shelved)))
    except GgufpressError as error:
        return row.model_copy(update={"reason": " ".join(str(error).split())})
    with suppress(OSError):
        write_atomically(
            memo, encode_record(_Remembered(fingerprint=examiner.fingerprint, source=source, file=row))
        )
    return row


def _severity(row: AuditedFile) -> tuple[bool, int, int, str]:
    worst = (
        rank(row.findings[0]) if row.findings else -1 if row.advice == "reconvert" else len(get_args(Advice))
    )
    return row.advice == "leave", worst, get_args(Advice).index(row.advice), row.path

"""`audit`: judge published files from their headers, and advise."""

import os
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, get_args

from ...core import events
from ...core.cache import remembered
from ...core.errors import GgufpressError, SourceError, UsageError, system_errors_explained
from ...core.files import scratch_folder
from ...formats.outcomes import Advice, Audit, AuditedFile
from ...formats.report import EFFECTS
from ...formats.source_card import read_source_card
from ...recipes.catalogue import find_source
from ...recipes.options import Options, PathLike, parse_options
from ...runtime.choice import using
from ..existing.diagnosis import Auditors, rank
from ..existing.files import ExistingFile, gguf_files_at, gguf_files_of, repositories


@system_errors_explained()
def audit(*targets: PathLike, **options: Any) -> Audit:
    """A target is a GGUF file, a folder, `hf://owner/repo` or `hf://owner`. Files come worst first."""
    parsed = parse_options(options, "audit")
    if parsed.source:  # A mistyped source is the user's error, not each file's.
        find_source(os.fspath(parsed.source), parsed.recipes)
    rows = []
    with scratch_folder() as scratch, closing(Auditors(parsed, scratch)) as auditors, using(auditors.runtime):
        for found in _gather([os.fspath(target) for target in targets]):
            rows.append(found if isinstance(found, AuditedFile) else _audit_one(found, auditors, parsed))
    if not any(rows):
        raise UsageError(
            "No GGUF model was found.", "Name a GGUF file, or a folder or repository that holds some."
        )
    return Audit(files=tuple(sorted(filter(None, rows), key=_severity)))


def _gather(targets: Sequence[str]) -> Iterator[ExistingFile | AuditedFile]:
    for target in targets:
        repos = repositories(target)
        if repos is None:
            yield from gguf_files_at(Path(target))
        for repo in repos or ():
            try:
                yield from gguf_files_of(target, repo)
            except GgufpressError as error:
                if len(targets) == 1 and len(repos or ()) == 1:
                    raise
                yield AuditedFile(path=f"hf://{repo}", advice="unknown", reason=error.cause)


def _audit_one(file: ExistingFile, auditors: Auditors, options: Options) -> AuditedFile | None:
    row = AuditedFile(path=file.path, advice="unknown", reason="", shards=len(file.names))
    try:
        card = read_source_card(file.files)
        named = str(options.source or (card.base_model, card.relation))
        # Both results are remembered, so that an audit that is run again reads no header.
        identity = [file.path, file.identity, named]
        contents = remembered(["audit of contents", *identity], lambda: _contents(file, auditors), _is_whole)
        if contents.get("damage"):
            return row.model_copy(update={"advice": "reconvert", "reason": contents["damage"]})
        if not contents.get("source"):
            return None
        row = row.model_copy(update={"source": contents["source"]})
        auditor = auditors.of(contents["source"])

        def diagnose() -> dict[str, Any]:
            with events.step(f"Auditing {file.path}"):
                return row.model_copy(update=vars(auditor.diagnose(file))).model_dump(mode="json")

        return AuditedFile.model_validate(remembered(["audit", *identity, auditor.fingerprint], diagnose))
    except GgufpressError as error:
        return row.model_copy(update={"reason": " ".join(str(error).split())})


def _contents(file: ExistingFile, auditors: Auditors) -> dict[str, str]:
    """Its `source`, or its `damage`, or nothing if the file is no model."""
    try:
        if not file.is_model:
            return {}
        file.require_whole()
    except SourceError as damage:
        return {"damage": damage.cause}
    return {"source": auditors.source_of(file)}


def _is_whole(contents: dict[str, str]) -> bool:
    return "damage" not in contents


def _severity(row: AuditedFile) -> tuple[bool, int, int, str]:
    worst = len(EFFECTS)
    if row.findings:
        worst = rank(row.findings[0])
    elif row.advice == "reconvert":  # The file is damaged.
        worst = -1
    return row.advice == "leave", worst, get_args(Advice).index(row.advice), row.path

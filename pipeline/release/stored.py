"""A release as it stands in a folder or on the Hub, and how manifests are cut and joined."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Self

from ...core.source import SourceFiles
from ...formats.manifest import FileEntry, Manifest, read_manifest
from ...formats.report import Check
from .migration import with_settings


@dataclass(frozen=True)
class Release:
    files: SourceFiles
    manifest: Manifest

    @classmethod
    def found_in(cls, files: SourceFiles | None) -> Self | None:
        manifest = read_manifest(files) if files else None
        return cls(files, with_settings(manifest)) if files and manifest else None

    def damage(self, entries: Iterable[FileEntry]) -> str | None:
        """In words, the first of these files that is not as the manifest says."""
        for entry in entries:
            if entry.name not in self.files.sizes:
                return f"{entry.name} is missing"
            if self.files.sizes[entry.name] != entry.size or self.files.digest(entry.name) != entry.sha256:
                return f"{entry.name} has changed since {'its gate' if entry.verdict else 'it was written'}"
        return None


def select(manifest: Manifest, quants: Collection[str], without: Collection[str] = ()) -> Manifest:
    """Only these quants, with the checks that judged them and their matrix, `without` some of its files."""
    entries = [entry for entry in manifest.files if entry.quant in quants]
    if any(entry.uses_imatrix for entry in entries):
        entries += [entry for entry in manifest.with_role("imatrix") if entry.name not in without]
    return _with_entries(manifest, entries, manifest.report.checks if manifest.report else ())


def without_verdicts(manifest: Manifest, quants: Collection[str]) -> Manifest:
    files = [e.model_copy(update={"verdict": None}) if e.quant in quants else e for e in manifest.files]
    return manifest.model_copy(update={"files": tuple(files)})


def join(new: Manifest, kept: Manifest | None) -> Manifest:
    """Checks of the vocabulary and the mapping are the new run's, if it ran the gate."""
    if not kept or not kept.files:
        return new
    new = new.model_copy(update={"fitted": {**kept.fitted, **new.fitted}})
    names = {entry.name for entry in new.files}
    has_matrix = bool(new.with_role("imatrix"))  # Then the text of the earlier one goes too.
    staying = [e for e in kept.files if e.name not in names and not (has_matrix and e.role == "imatrix")]
    entries = [*staying, *new.files]
    old_checks = kept.report.checks if kept.report else ()
    if not new.report:
        return _with_entries(new.model_copy(update={"report": kept.report}), entries, old_checks)
    return _with_entries(new, entries, [*new.report.checks, *(check for check in old_checks if check.files)])


def _with_entries(manifest: Manifest, entries: list[FileEntry], checks: Iterable[Check]) -> Manifest:
    entries = sorted(entries, key=lambda entry: entry.name)
    judged = tuple(entry.name for entry in entries if entry.verdict and entry.quant)
    report = None
    if manifest.report and judged:
        # The checks of all files come first, then each file's own, whichever run made them.
        kept = sorted((c for c in checks if set(c.files) <= set(judged)), key=lambda check: check.files)
        report = manifest.report.model_copy(update={"files": judged, "checks": tuple(kept)})
    fitted = {
        quant: types for quant, types in manifest.fitted.items() if any(e.quant == quant for e in entries)
    }
    return manifest.model_copy(update={"files": tuple(entries), "report": report, "fitted": fitted})

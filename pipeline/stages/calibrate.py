"""Stage: read the importance matrix, take it from an earlier release, or compute it from a text."""

import hashlib
import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from ...convert.quantize.calibrate import compute_imatrix
from ...convert.quantize.sampled_text import builtin_text, default_tokens, sample_text
from ...core import events
from ...core.digests import digest_of, hash_file
from ...core.documents import read_user_text
from ...core.errors import UsageError
from ...core.files import write_atomically, write_file
from ...formats.imatrix import ImportanceMatrix, read_imatrix, write_imatrix
from ...formats.manifest import FileEntry
from ...formats.mapped import MappedModel
from ...formats.moments import Moments
from ...formats.vocab import vocabulary_keys
from ...recipes.quant_tables import ImatrixTable
from ...text.calibration import calibration_text
from ..release.artifact import IMATRIX, Artifact
from ..release.contents import SAMPLED_DATASET, UNNAMED_DATASET, may_hold_text
from ..release.inputs import STAGES, has_same_matrix, has_users_text, recipe_inputs
from ..release.reuse import derivations, quant_basis
from ..source import Source
from .download import download_weights
from .find_work import Work
from .plan import Plan

# In the build folder. Unlike the scratch files, it outlives a run that is killed.
UNFINISHED = ".ggufpress-unfinished"
# The matrix is written beside the moments last, and so says that they are whole.
MOMENTS_DONE = "imatrix.gguf"
# Texts of separate origins share few runs of so many words.
PHRASE_WORDS, TOLERATED_OVERLAP = 8, 0.05


@dataclass(frozen=True)
class StoredMatrix:
    """`moments` gives the second moments of the same text, and computes them if it must.

    A matrix that was reused had `former_sha256`, which differs if it gave its text another name.
    """

    matrix: ImportanceMatrix
    sha256: str
    files: Mapping[Path, FileEntry]
    moments: Callable[[], Moments]
    former_sha256: str

    def bases(self, source: Source, artifact: Artifact) -> set[str]:
        """An earlier quant that has one of these was made with this matrix."""
        return {quant_basis(source, artifact, sha256) for sha256 in (self.sha256, self.former_sha256)}


def calibrate(plan: Plan, work: Work, model: MappedModel | None) -> StoredMatrix | None:
    users = [artifact for artifact in plan.files if artifact.uses_imatrix]
    if not model or not users:
        return None
    source, calibration = plan.source, _Calibration(plan, work, model)
    download_weights(plan, model)
    if standing := _standing_matrix(work, users, calibration):
        events.note("The importance matrix is current, and is reused.")
        matrix, former, text = standing
        basis = former.basis
    elif kept := [artifact.label for artifact in users if artifact.kept_matrix]:
        raise _needs_text(f"The importance matrix of {', '.join(kept)} is missing or damaged")
    elif file := source.recipe.imatrix.file:
        matrix, basis, text = read_imatrix(file), None, None
    else:
        matrix, basis, text = (
            calibration.matrix(),
            calibration.basis,
            calibration.text.encode(errors="replace"),
        )
    matrix = replace(matrix, dataset=_dataset_name(source, users[0], matrix))
    path = work.scratch / plan.imatrix_name
    write_imatrix(path, matrix)
    files = {path: _entry(path, basis)}
    if text is not None and may_hold_text(source, hashlib.sha256(text).hexdigest()):
        text_path = work.scratch / plan.calibration_name
        write_file(text_path, text)
        files[text_path] = _entry(text_path, None)
    sha256 = files[path].sha256
    return StoredMatrix(matrix, sha256, files, calibration.moments, former.sha256 if standing else sha256)


def forget_unfinished(source: Source) -> None:
    shutil.rmtree(source.out / UNFINISHED, ignore_errors=True)


@dataclass
class _Calibration:
    """The command's own calibration. Its text is made only when something must be computed from it."""

    plan: Plan
    work: Work
    model: MappedModel

    @property
    def table(self) -> ImatrixTable:
        return self.plan.source.recipe.imatrix

    @property
    def is_sampled(self) -> bool:
        return self.table.sample or not self.table.calibration

    @cached_property
    def users_text(self) -> str:
        if not self.table.calibration:
            return ""
        text = calibration_text(self.table.calibration, self.plan.subject.tokenizer)
        if scored := self.plan.source.recipe.quality.text:
            _warn_of_overlap(read_user_text(scored), text)
        return text

    @cached_property
    def sampled_tokens(self) -> int:
        for_moments = self.plan.source.recipe.rounding != "ggml"
        return self.table.sampled_tokens or default_tokens(self.model, for_moments=for_moments)

    @cached_property
    def basis(self) -> str:
        """Token ids stand for the tokenizer, so that a new template or stop id does not redo the matrix.

        A text that the model writes is not kept, so the ids of the built-in text stand for it.
        """
        source, model, table = self.plan.source, self.model, self.table
        known_text = self.users_text + (builtin_text() if self.is_sampled else "")
        return digest_of(
            source.weights_digest,
            {key: value.data for key, value in model.metadata.items()},
            derivations(model),
            self.plan.subject.encode(known_text),
            [table.chunk_tokens, table.chunks, STAGES["tensors"], STAGES["imatrix"]],
            *recipe_inputs(source.recipe, "imatrix").items(),
            *([self.sampled_tokens] if self.is_sampled else []),
        )

    @cached_property
    def text(self) -> str:
        """The user's, the model's or both."""
        if not self.is_sampled:
            return self.users_text
        kept, subject = self.plan.source.out / UNFINISHED / f"{self.basis[:16]}.txt", self.plan.subject
        if kept.is_file():
            return kept.read_bytes().decode()
        text = sample_text(
            self.model,
            vocabulary_keys(subject.metadata),
            subject.tokenizer,
            self.sampled_tokens,
            scratch=self.work.scratch,
            threads=subject.threads,
        )
        text = f"{self.users_text}\n\n{text}" if self.users_text else text
        write_atomically(kept, text.encode(errors="replace"))
        return text

    def matrix(self) -> ImportanceMatrix:
        if self.plan.source.recipe.rounding == "compensated":
            return read_imatrix(self.moments().folder / MOMENTS_DONE)
        return self._compute(None)

    def moments(self) -> Moments:
        if kept := [each.label for each in self.plan.files if each.kept_matrix and each.rounding != "ggml"]:
            raise _needs_text(f"Tensors of {', '.join(kept)} must be rounded again")
        moments = Moments(self.plan.source.out / UNFINISHED / "rounding" / self.basis[:16])
        if not (moments.folder / MOMENTS_DONE).is_file():
            with suppress(FileNotFoundError):
                shutil.rmtree(moments.folder.parent)
            moments.folder.mkdir(parents=True)
            write_imatrix(moments.folder / MOMENTS_DONE, self._compute(moments))
        return moments

    def _compute(self, moments: Moments | None) -> ImportanceMatrix:
        subject = self.plan.subject
        return compute_imatrix(
            self.model,
            vocabulary_keys(subject.metadata),
            self.text,
            self.table,
            scratch=self.work.scratch,
            threads=subject.threads,
            moments=moments,
        )


def _standing_matrix(
    work: Work, users: Sequence[Artifact], calibration: _Calibration
) -> tuple[ImportanceMatrix, FileEntry, bytes | None] | None:
    """A release's matrix that is still right, with its entry, and with its text if that stands beside it."""
    source, table = work.source, calibration.table
    user = next((artifact for artifact in users if artifact.kept_matrix), users[0])
    # The destination's comes first, since the quants that stay there were made with it.
    for release in reversed(work.releases):
        whole = [entry for entry in release.manifest.with_role("imatrix") if not release.damage([entry])]
        matrix = next((entry for entry in whole if entry.name.endswith(".gguf")), None)
        text = next((entry for entry in whole if entry != matrix), None)
        lacks_text = table.publish_text and not (text or table.file or user.kept_matrix)
        if not matrix or lacks_text:
            continue
        is_right = any(has_same_matrix(entry, source, user) for entry in release.manifest.files)
        if is_right or (not user.kept_matrix and not table.file and matrix.basis == calibration.basis):
            found = read_imatrix(release.files.fetch(matrix.name))
            return found, matrix, release.files.read(text.name) if text else None
    return None


def _dataset_name(source: Source, artifact: Artifact, matrix: ImportanceMatrix) -> str:
    """What the matrix and the headers call the calibration text."""
    table = source.recipe.imatrix
    if not has_users_text(source, artifact):
        return SAMPLED_DATASET
    if not table.publish_text:
        return UNNAMED_DATASET
    return table.calibration.name if table.calibration and not artifact.kept_matrix else matrix.dataset


def _needs_text(cause: str) -> UsageError:
    return UsageError(
        f"{cause}, and this command lacks the calibration that it was made with.",
        "Give that calibration and rounding again, or pass --remake to do without.",
    )


def _warn_of_overlap(scored: str, calibration: str) -> None:
    def phrases(text: str) -> set[str]:
        words = text.split()
        return {
            " ".join(words[at : at + PHRASE_WORDS]) for at in range(max(1, len(words) - PHRASE_WORDS + 1))
        }

    measured = phrases(scored)
    if (share := len(measured & phrases(calibration)) / len(measured)) > TOLERATED_OVERLAP:
        events.warn(
            f"{share:.0%} of quality.text is in the calibration text too, "
            "so the figures will flatter the quants. Name another."
        )


def _entry(path: Path, basis: str | None) -> FileEntry:
    return IMATRIX.entry(path.name, path.stat().st_size, hash_file(path), basis)

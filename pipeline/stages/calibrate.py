"""Stage: read the importance matrix, take it from an earlier release, or compute it from a text."""

import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from ...convert.quantize.calibrate import compute_imatrix
from ...convert.quantize.sampled_text import default_tokens, sample_text
from ...core import events
from ...core.digests import digest_of, hash_file
from ...core.documents import read_user_text
from ...core.files import write_atomically, write_file
from ...formats.imatrix import ImportanceMatrix, read_imatrix, write_imatrix
from ...formats.manifest import FileEntry
from ...formats.mapped import MappedModel
from ...formats.moments import Moments
from ...formats.vocab import vocabulary_keys
from ...text.calibration import calibration_text
from ..release.artifact import IMATRIX
from ..release.inputs import STAGES, recipe_inputs
from ..release.reuse import derivations
from ..release.stored import Release
from ..source import Source
from .download import download_weights
from .find_work import Work
from .plan import Plan

# In the build folder. Unlike the scratch files, it outlives a run that is killed.
UNFINISHED = ".ggufpress-unfinished"
# Texts of separate origins share few runs of so many words.
PHRASE_WORDS, TOLERATED_OVERLAP = 8, 0.05


@dataclass(frozen=True)
class StoredMatrix:
    """`moments` gives the second moments of the same text, and computes them if it must."""

    matrix: ImportanceMatrix
    sha256: str
    files: Mapping[Path, FileEntry]
    moments: Callable[[], Moments] | None = None


def calibrate(plan: Plan, work: Work, model: MappedModel | None) -> StoredMatrix | None:
    if not model or not plan.uses_imatrix:
        return None
    source, path = plan.source, work.scratch / plan.imatrix_name
    download_weights(plan, model)
    if file := source.recipe.imatrix.file:
        return _stored(read_imatrix(file), path, None, {})
    model_digest = [
        source.weights_digest,
        {key: value.data for key, value in model.metadata.items()},
        derivations(model),
    ]
    text, text_basis = _calibration_text(plan, work, model, digest_of(*model_digest))
    text_path, table = work.scratch / plan.calibration_name, source.recipe.imatrix
    write_file(text_path, text.encode(errors="replace"))
    # The text's ids stand for the tokenizer, so that a new template or stop id does not redo the matrix.
    basis = digest_of(
        *model_digest,
        plan.subject.encode(text),
        [table.chunk_tokens, table.chunks, STAGES["tensors"], STAGES["imatrix"]],
        *recipe_inputs(source.recipe, "imatrix").items(),
    )
    compute = partial(
        compute_imatrix,
        model,
        vocabulary_keys(plan.subject.metadata),
        text,
        table,
        scratch=work.scratch,
        threads=plan.subject.threads,
    )
    moments = Moments(source.out / UNFINISHED / "rounding" / basis[:16])
    if earlier := _earlier(work.releases, basis):
        events.note("The importance matrix is current, and is reused.")
        matrix = read_imatrix(earlier)
    else:
        matrix = _with_moments(moments, compute) if source.recipe.rounding == "compensated" else compute()

    def filled_moments() -> Moments:
        _with_moments(moments, compute)
        return moments

    return replace(
        _stored(matrix, path, basis, {text_path: _entry(text_path, text_basis)}), moments=filled_moments
    )


def forget_unfinished(source: Source) -> None:
    shutil.rmtree(source.out / UNFINISHED, ignore_errors=True)


def _calibration_text(
    plan: Plan, work: Work, model: MappedModel, model_digest: str
) -> tuple[str, str | None]:
    """The user's, the model's or both; and, if the model wrote any of it, a hash of what it comes from."""
    table, subject = plan.source.recipe.imatrix, plan.subject
    own = calibration_text(table.calibration, subject.tokenizer) if table.calibration else ""
    if own and (scored := plan.source.recipe.quality.text):
        _warn_of_overlap(read_user_text(scored), own)
    if table.calibration and not table.sample:
        return own, None
    tokens = table.sampled_tokens or default_tokens(model, for_moments=plan.source.recipe.rounding != "ggml")
    basis = digest_of(model_digest, own, tokens, STAGES["imatrix"])
    kept = plan.source.out / UNFINISHED / f"{basis[:16]}.txt"
    if path := kept if kept.is_file() else _earlier(work.releases, basis):
        return path.read_bytes().decode(), basis
    vocab = vocabulary_keys(subject.metadata)
    text = sample_text(model, vocab, subject.tokenizer, tokens, scratch=work.scratch, threads=subject.threads)
    text = f"{own}\n\n{text}" if own else text
    write_atomically(kept, text.encode(errors="replace"))
    return text, basis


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


def _with_moments(moments: Moments, compute: Callable[..., ImportanceMatrix]) -> ImportanceMatrix:
    """The matrix is written last, and so says that the moments beside it are whole."""
    done = moments.folder / "imatrix.gguf"
    if not done.is_file():
        with suppress(FileNotFoundError):
            shutil.rmtree(moments.folder.parent)
        moments.folder.mkdir(parents=True)
        write_imatrix(done, compute(moments=moments))
    return read_imatrix(done)


def _stored(
    matrix: ImportanceMatrix, path: Path, basis: str | None, more: Mapping[Path, FileEntry]
) -> StoredMatrix:
    write_imatrix(path, matrix)
    entry = _entry(path, basis)
    return StoredMatrix(matrix, entry.sha256, {path: entry, **more})


def _entry(path: Path, basis: str | None) -> FileEntry:
    return IMATRIX.entry(path.name, path.stat().st_size, hash_file(path), basis=basis)


def _earlier(releases: Sequence[Release], basis: str) -> Path | None:
    for release in releases:
        for entry in release.manifest.with_role("imatrix"):
            if entry.basis == basis and not release.damage([entry]):
                return release.files.fetch(entry.name)
    return None

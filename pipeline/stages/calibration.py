"""A command's own calibration: its text, and the importance matrix and the moments that come from it."""

import shutil
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from ...calibrate.importance import compute_imatrix
from ...calibrate.sampled_text import builtin_text, default_tokens, sample_text
from ...core import events
from ...core.digests import digest_of
from ...core.documents import read_user_text
from ...core.files import write_atomically
from ...formats.imatrix import ImportanceMatrix, read_imatrix, write_imatrix
from ...formats.mapped import MappedModel
from ...formats.moments import Moments
from ...formats.vocab import vocabulary_keys
from ...recipes.quant_tables import ImatrixTable
from ...text.calibration import calibration_text
from ..release.inputs import STAGES, recipe_inputs
from ..release.reuse import derivations
from .find_work import Work
from .model import Model
from .unfinished import unfinished_folder

# The matrix is written beside the moments last, and so says that they are whole.
MOMENTS_DONE = "imatrix.gguf"
# Texts of separate origins share few runs of so many words.
PHRASE_WORDS, TOLERATED_OVERLAP = 8, 0.05


@dataclass
class Calibration:
    """Sampling a text takes minutes, so it is made only when something must be computed from it."""

    work: Work
    model: Model
    mapped: MappedModel

    @property
    def table(self) -> ImatrixTable:
        return self.work.request.recipe.imatrix

    @property
    def is_sampled(self) -> bool:
        return self.table.sample or not self.table.calibration

    @cached_property
    def users_text(self) -> str:
        if not self.table.calibration:
            return ""
        text = calibration_text(self.table.calibration, self.model.text.tokenizer)
        scored = self.work.request.recipe.quality.text
        if scored:
            _warn_of_overlap(read_user_text(scored), text)
        return text

    @cached_property
    def sampled_tokens(self) -> int:
        for_moments = self.work.request.recipe.rounding != "ggml"
        return self.table.sampled_tokens or default_tokens(self.mapped, for_moments=for_moments)

    @cached_property
    def made_from(self) -> str:
        """A hash of all that the matrix depends on.

        Token ids stand for the tokenizer, so that a new template or stop id does not redo the matrix. A text
        that the model writes is not kept, so the ids of the built-in text stand for it.
        """
        request = self.work.request
        known_text = self.users_text
        if self.is_sampled:
            known_text += builtin_text()
        parts: list[object] = [
            request.checkpoint.weights_digest,
            {key: value.data for key, value in self.mapped.metadata.items()},
            derivations(self.mapped),
            self.model.text.encode(known_text),
            [self.table.chunk_tokens, self.table.chunks, STAGES["tensors"], STAGES["imatrix"]],
            *recipe_inputs(request.recipe, "imatrix").items(),
        ]
        if self.is_sampled:
            parts.append(self.sampled_tokens)
        return digest_of(*parts)

    @cached_property
    def text(self) -> str:
        """The user's, the model's or both."""
        if not self.is_sampled:
            return self.users_text
        kept = unfinished_folder(self.work.request) / f"{self.made_from[:16]}.txt"
        if kept.is_file():
            return kept.read_bytes().decode()
        text = sample_text(
            self.mapped,
            vocabulary_keys(self.model.metadata),
            self.model.text.tokenizer,
            self.sampled_tokens,
            scratch=self.work.scratch,
            threads=self.work.request.options.thread_count,
        )
        if self.users_text:
            text = f"{self.users_text}\n\n{text}"
        write_atomically(kept, text.encode(errors="replace"))
        return text

    def compute_matrix(self, moments: Moments | None = None) -> ImportanceMatrix:
        """The same pass fills `moments`."""
        return compute_imatrix(
            self.mapped,
            vocabulary_keys(self.model.metadata),
            self.text,
            self.table,
            scratch=self.work.scratch,
            threads=self.work.request.options.thread_count,
            moments=moments,
        )

    def compute_matrix_and_moments(self) -> tuple[ImportanceMatrix, Moments]:
        """Those of a run that was killed are taken as they are, if they are whole."""
        moments = Moments(unfinished_folder(self.work.request) / "rounding" / self.made_from[:16])
        done = moments.folder / MOMENTS_DONE
        if not done.is_file():
            with suppress(FileNotFoundError):
                shutil.rmtree(moments.folder.parent)
            moments.folder.mkdir(parents=True)
            write_imatrix(done, self.compute_matrix(moments))
        return read_imatrix(done), moments


def _warn_of_overlap(scored: str, calibration: str) -> None:
    measured = _phrases(scored)
    share = len(measured & _phrases(calibration)) / len(measured)
    if share > TOLERATED_OVERLAP:
        events.warn(
            f"{share:.0%} of quality.text is in the calibration text too, "
            "so the figures will flatter the quants. Name another."
        )


def _phrases(text: str) -> set[str]:
    words = text.split()
    starts = range(max(1, len(words) - PHRASE_WORDS + 1))
    return {" ".join(words[start : start + PHRASE_WORDS]) for start in starts}

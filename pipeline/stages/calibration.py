"""A command's own calibration: its text, and the importance matrix and rounded tensors that come from it."""

import re
import shutil
from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property

from ...calibrate.compensation import Compensation
from ...calibrate.default_text import builtin_text, default_text, default_tokens
from ...calibrate.importance import CalibrationInputs, compute_imatrix
from ...core import events
from ...core.digests import digest_of
from ...core.files import write_atomically
from ...core.text_digests import digest_with_texts
from ...formats.header import TensorInfo
from ...formats.imatrix import ImportanceMatrix, read_imatrix, write_imatrix
from ...formats.mapped import MappedModel
from ...formats.vocab import vocabulary_keys
from ...recipes.quant_tables import ImatrixTable
from ...text.rows.texts import user_text
from ..release.inputs import STAGES, recipe_inputs
from ..release.reuse import derivations
from .find_work import Work
from .model import Model
from .unfinished import unfinished_folder

# Texts of separate origins share few runs of so many words.
PHRASE_WORDS, TOLERATED_OVERLAP = 8, 0.05
# Tokenizers need some 20 bytes for each character, so only the start of a long text is encoded for its hash.
HASHED_AS_IDS = 1 << 20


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
        request, tokenizer = self.work.request, self.model.text.tokenizer
        tokens = self.table.chunks and self.table.chunks * self.table.chunk_tokens
        text = user_text(self.table.calibration, tokenizer, tokens)
        scored = request.recipe.quality.text
        if scored:
            _warn_of_overlap(user_text(scored, tokenizer, request.gate.quality_tokens), text)
        return text

    @cached_property
    def sampled_tokens(self) -> int:
        return self.table.sampled_tokens or default_tokens(self.mapped)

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
            self.model.text.encode(known_text[:HASHED_AS_IDS]),
            [self.table.chunk_tokens, self.table.chunks, STAGES["tensors"], STAGES["imatrix"]],
            *recipe_inputs(request.recipe, "imatrix").items(),
        ]
        if len(known_text) > HASHED_AS_IDS:
            parts.append(digest_with_texts(self.table.calibration))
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
        text = default_text(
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

    @cached_property
    def inputs(self) -> CalibrationInputs:
        vocab = vocabulary_keys(self.model.metadata)
        threads = self.work.request.options.thread_count
        return CalibrationInputs(self.mapped, vocab, self.text, self.table, self.work.scratch, threads)

    @cached_property
    def compensation(self) -> Compensation:
        """It takes over the tensors that a killed run has rounded from the same model and text."""
        request = self.work.request
        folder = unfinished_folder(request) / "rounding" / self.made_from[:16]
        if not folder.is_dir():
            shutil.rmtree(folder.parent, ignore_errors=True)
            folder.mkdir(parents=True)
        return Compensation(self.inputs, folder, request.options.kernels, request.gate.memory)

    def compute_matrix(self, compensated: Collection[TensorInfo] | None) -> ImportanceMatrix:
        """The same pass rounds the tensors that are `compensated`.

        None says that no quant will be. The text is then read a chunk at a time, in far less memory.
        """
        kept = unfinished_folder(self.work.request) / f"{self.made_from[:16]}.gguf"
        if not kept.is_file():
            matrix = None if compensated is None else self.compensation.round_with_matrix(compensated)
            write_imatrix(kept, matrix or compute_imatrix(self.inputs))
        return read_imatrix(kept)


def _warn_of_overlap(scored: str, calibration: str) -> None:
    measured = set(_phrases(scored))
    share = len(measured.intersection(_phrases(calibration))) / max(1, len(measured))
    if share > TOLERATED_OVERLAP:
        events.warn(
            f"{share:.0%} of quality.text is in the calibration text too, "
            "so the figures will flatter the quants. Name another."
        )


def _phrases(text: str) -> Iterator[tuple[str, ...]]:
    latest: deque[str] = deque(maxlen=PHRASE_WORDS)
    for word in re.finditer(r"\S+", text):
        latest.append(word[0])
        if len(latest) == PHRASE_WORDS:
            yield tuple(latest)

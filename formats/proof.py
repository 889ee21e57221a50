"""What the two sides of a proof are given, what they answer, and how the source chose its experts."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Topic = Literal["prose", "chat", "added", "far", "image", "experts"]

TOKENS = 512
# A fault in a layer shows in any logits. `source_rows` judges each row of the head.
FEW_LOGITS = 4096
# Two scores are tied if they lie within this share of the spread of that token's scores.
TIE = 0.01


@dataclass(frozen=True)
class Input:
    """Under the topic `experts`, each token is sent to one expert, in turn, and the routers have no say."""

    ids: tuple[int, ...]
    topic: Topic = "prose"
    # Where a passage starts after its query, if token types are to tell them apart.
    second_text_from: int | None = None
    # Given where they skip. A stretch after a gap sees the first stretch, and its first token only itself.
    positions: tuple[int, ...] = ()
    # Each token's time, height and width, as RoPE gets them around an image.
    image_positions: tuple[tuple[int, ...], ...] = ()

    @property
    def compared_rows(self) -> list[int]:
        """Of a long text, the start and the end."""
        count = len(self.ids)
        if self.topic == "experts":
            return list(range(count))
        return [n for n in range(count) if n < TOKENS // 2 or n >= count - TOKENS // 2]

    @property
    def compared_logits(self) -> slice:
        return slice(None if self.topic == "prose" else FEW_LOGITS)

    @property
    def stretches(self) -> list[int]:
        """For each token, the number of gaps before it."""
        gaps = np.diff(self.positions or range(len(self.ids))) != 1
        return [0, *np.cumsum(gaps).tolist()]

    def states(self, width: int) -> Floats:
        """What a prediction layer gets in place of the model's last states. Any will do, as it norms them."""
        return np.random.default_rng(0).standard_normal((len(self.ids), width), np.float32)


@dataclass(frozen=True)
class Answer:
    """To one input: the compared logits, the token states, or one row of scores."""

    rows: Floats
    pooled: Floats | None = None


@dataclass(frozen=True)
class Routes:
    """One router's work on one input in the source, with a row for each token."""

    chosen: NDArray[np.int64]
    scores: Floats
    # Whether the choice among groups of experts, which comes first, was a tie.
    groups_tied: NDArray[np.bool_]
    # Whether the router's matrix was taken as zeros.
    is_silenced: bool

    def ties_with(self, tokens: NDArray[np.intp], other: NDArray[np.int32]) -> NDArray[np.bool_]:
        """For each of these tokens, whether the `other` experts are as good a choice, by the source."""
        scores = self.scores[tokens]
        least, others_least = (
            np.take_along_axis(scores, experts, axis=1).min(axis=1)
            for experts in (self.chosen[tokens], other)
        )
        spread = np.ma.masked_invalid(scores).std(axis=1).filled(0)
        tied: NDArray[np.bool_] = (least - others_least <= TIE * spread) | self.groups_tied[tokens]
        return tied

    def save(self, folder: Path, input_number: int, router: int) -> None:
        np.savez(folder / f"{input_number}-routes-{router}.npz", **vars(self))

    @classmethod
    def load(cls, folder: Path, input_number: int, router: int) -> Self | None:
        """None if the source has no such router, or chooses in a way that could not be watched."""
        path = folder / f"{input_number}-routes-{router}.npz"
        if not path.exists():
            return None
        with np.load(path) as saved:
            return cls(**saved)

"""Running a file on a text, and how far its answers lie from a baseline's."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

import numpy as np

from ...core.errors import SourceError, UsageError
from ...formats.header import Header
from ...formats.mapped import ModelKind, predicts_tokens
from ...runtime.ggml import Floats
from ...runtime.model import open_model
from ..metrics import cosines, kl_divergence, log_softmax

Encoder = Callable[[str], list[int]]

# Tokens in one input. A model that answers once for each input gets several short ones.
WINDOWS: dict[ModelKind, int] = {"causal": 512, "seq2seq": 128, "embedding": 64, "reranker": 64}
# More than real tokenizers put in a token on average, so that a long text need not be encoded whole.
CHARACTERS_PER_TOKEN = 32


class BadResults(SourceError):
    """A file runs, but its results are not finite or have the wrong size."""


@dataclass(frozen=True)
class Evaluation:
    """Inputs for a model of some kind. Each has the special tokens that the tokenizer adds."""

    kind: ModelKind
    inputs: tuple[tuple[int, ...], ...]

    @property
    def tokens(self) -> int:
        return sum(map(len, self.inputs))

    @property
    def predicts_tokens(self) -> bool:
        return predicts_tokens(self.kind)

    def answers(self, paths: Sequence[Path], threads: int) -> Iterator[Floats]:
        """Log-probabilities in batches of rows; or for each input, one row with its embedding or scores."""
        with open_model(paths, threads=threads, exact=False, context=max(map(len, self.inputs))) as model:
            for ids in self.inputs:
                for rows in model.logit_batches(ids) if self.predicts_tokens else [model.pooled(ids)[None]]:
                    if not np.isfinite(rows).all():
                        raise BadResults(f"{paths[0].name} loads, but its results hold NaN or infinity.")
                    yield log_softmax(rows) if self.predicts_tokens else rows

    def perplexity(self, answers: Iterator[Floats]) -> float:
        # A causal model's row predicts the next token, so each input's last row has no target.
        targets = iter([t for ids in self.inputs for t in ((*ids[1:], -1) if self.kind == "causal" else ids)])
        scores = [row[t] for rows in answers for row, t in zip(rows, targets, strict=False) if t >= 0]
        return float(np.exp(min(-np.mean(scores, dtype=np.float64), 100)))

    def distance(self, baseline: Iterator[Floats], answers: Iterator[Floats]) -> dict[str, float]:
        """The figures of this kind of model, as means over all rows."""
        measure = {"embedding": _cosine, "reranker": _score_difference}.get(self.kind, _divergence)
        batches = []
        for expected, found in zip(baseline, answers, strict=True):
            if expected.shape != found.shape:
                raise BadResults(f"It gives {found.shape[1]:,} values at a time, not {expected.shape[1]:,}.")
            batches.append(measure(expected, found))
        means = {name: np.concatenate([batch[name] for batch in batches]).mean() for name in batches[0]}
        return {name: round(float(mean), 6) + 0.0 for name, mean in means.items()}


def builtin_prose() -> str:
    return (Path(__file__).parents[1] / "texts" / "prose.txt").read_text("utf-8")


def make_evaluation(kind: ModelKind, header: Header, text: str, encode: Encoder, tokens: int) -> Evaluation:
    """The start of `text`, cut into inputs that fit the model's context."""
    ids, added = encode(text[: tokens * CHARACTERS_PER_TOKEN]), encode("")
    head = [pair[0] for pair in takewhile(lambda pair: pair[0] == pair[1], zip(added, ids, strict=False))]
    tail = added[len(head) :]
    body = ids[len(head) : len(ids) - len(tail)][: tokens - len(added)]
    if len(body) < 2:
        raise UsageError("The text for the quality check is empty.", "Name one with a few pages of prose.")
    context = header.get(f"{header.get('general.architecture')}.context_length")
    window = min(WINDOWS[kind], context) if isinstance(context, int) else WINDOWS[kind]
    stride = max(2, window - len(added))
    return Evaluation(
        kind, tuple((*head, *body[at : at + stride], *tail) for at in range(0, len(body), stride))
    )


def _divergence(baseline: Floats, answers: Floats) -> dict[str, Floats]:
    kl = [max(0, kl_divergence(p, q)) for p, q in zip(baseline, answers, strict=True)]
    return {"kl": np.array(kl), "top1": baseline.argmax(axis=1) == answers.argmax(axis=1)}


def _cosine(baseline: Floats, answers: Floats) -> dict[str, Floats]:
    return {"cosine": cosines(baseline, answers)}


def _score_difference(baseline: Floats, answers: Floats) -> dict[str, Floats]:
    return {"score_difference": np.abs(baseline - answers).max(axis=1)}

"""How far llama.cpp's answers lie from transformers', for each kind of model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ...convert.checkpoint.lazy import Array
from ...formats.mapped import ModelKind
from ...runtime.model import Model
from ..metrics import cosines, kl_divergence, log_softmax
from .inputs import Input

MAX_KL = 1e-4
MIN_COSINE = 0.999
# Pooling averages faults away, so the tokens' own states are held to more.
MIN_TOKEN_COSINE = 0.9999
# Of the largest score, or of 1 if that is more.
MAX_SCORE_ERROR = 0.02


@dataclass(frozen=True)
class Distance:
    """`text` gives the figures in words, and `bound` what a right mapping reaches."""

    figures: dict[str, float]
    close: bool
    text: str
    bound: str


def measure(
    kind: ModelKind, model: Model, inputs: Sequence[Input], pooling: str, references: Sequence[Array]
) -> list[Distance]:
    """Run the model once, and compare it with each of `references`: the rows that transformers gave."""
    if kind == "reranker":
        scores = np.stack([model.pooled(each.ids) for each in inputs])
        return [_score_distance(reference, scores) for reference in references]
    if kind == "embedding":
        pooled = np.stack([model.pooled(each.ids) for each in inputs])
        states = np.concatenate([model.token_states(each.ids) for each in inputs])
        return [
            _embedding_distance(_pool(reference, inputs, pooling), pooled, reference, states)
            for reference in references
        ]
    divergences: list[list[float]] = [[] for _ in references]
    for row, logits in enumerate(_logits(model, inputs[0])):
        found = log_softmax(logits.astype(np.float64))
        for by_token, reference in zip(divergences, references, strict=True):
            by_token.append(abs(kl_divergence(log_softmax(reference[row].astype(np.float64)), found)))
    return [_kl_distance(np.array(by_token)) for by_token in divergences]


def _kl_distance(by_token: Array) -> Distance:
    kl, median = _rounded(by_token.mean()), _rounded(np.median(by_token))
    return Distance(
        {"kl": kl, "median_kl": median}, kl < MAX_KL, f"a mean KL of {kl:.2g}", f"under {MAX_KL:g}"
    )


def _logits(model: Model, given: Input) -> Iterator[Array]:
    wanted = set(given.positions)
    rows = (row for batch in model.logit_batches(given.ids) for row in batch)
    return (row for position, row in enumerate(rows) if position in wanted)


def _pool(states: Array, inputs: Sequence[Input], pooling: str) -> Array:
    texts = np.split(states, np.cumsum([len(each.ids) for each in inputs])[:-1])
    return np.stack(
        [{"mean": text.mean(axis=0), "cls": text[0], "last": text[-1]}[pooling] for text in texts]
    )


def _embedding_distance(true_pooled: Array, pooled: Array, true_states: Array, states: Array) -> Distance:
    cosine = round(float(cosines(true_pooled.astype(np.float64), pooled.astype(np.float64)).min()), 8)
    by_token = round(float(cosines(true_states.astype(np.float64), states.astype(np.float64)).mean()), 8)
    return Distance(
        {"cosine": cosine, "token_cosine": by_token},
        cosine > MIN_COSINE and by_token > MIN_TOKEN_COSINE,
        f"a cosine of {cosine:.6f} (worst embedding) and {by_token:.6f} (mean of single tokens)",
        f"over {MIN_COSINE} and {MIN_TOKEN_COSINE}",
    )


def _score_distance(reference: Array, scores: Array) -> Distance:
    difference = _rounded(np.abs(reference - scores).max())
    allowed = MAX_SCORE_ERROR * max(1.0, float(np.abs(reference).max()))
    text = f"a difference in scores of up to {difference:.2g}"
    return Distance({"score_difference": difference}, difference < allowed, text, f"under {allowed:.2g}")


def _rounded(value: float) -> float:
    """Further digits depend on the number of threads."""
    return float(f"{value:.2g}")

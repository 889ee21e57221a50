"""How far llama.cpp's answers lie from transformers', for each kind of model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...formats.mapped import ModelKind
from ...runtime.model import Model
from .inputs import Input

Array = NDArray[Any]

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
    kind: ModelKind, model: Model, inputs: Sequence[Input], pooling: str, truths: Sequence[Array]
) -> list[Distance]:
    """Run the model once, and compare it with each of `truths`: the rows that transformers gave."""
    if kind == "reranker":
        scores = np.stack([model.pooled(each.ids) for each in inputs])
        return [_score_distance(truth, scores) for truth in truths]
    if kind == "embedding":
        pooled = np.stack([model.pooled(each.ids) for each in inputs])
        states = np.concatenate([model.token_states(each.ids) for each in inputs])
        return [_embedding_distance(_pool(truth, inputs, pooling), pooled, truth, states) for truth in truths]
    divergences = [
        [_divergence(_log_softmax(truth[row]), found) for truth in truths]
        for row, found in enumerate(map(_log_softmax, _logits(model, inputs[0])))
    ]
    return [_kl_distance(by_token) for by_token in np.transpose(divergences)]


def _kl_distance(by_token: Array) -> Distance:
    kl, median = _rounded(by_token.mean()), _rounded(np.median(by_token))
    return Distance(
        {"kl": kl, "median_kl": median}, kl < MAX_KL, f"a mean KL of {kl:.2g}", f"under {MAX_KL:g}"
    )


def _logits(model: Model, given: Input) -> Iterator[Array]:
    wanted = set(given.positions)
    rows = (row for batch in model.logit_batches(given.ids) for row in batch)
    return (row for position, row in enumerate(rows) if position in wanted)


def _log_softmax(logits: Array) -> Array:
    shifted: Array = logits.astype(np.float64) - logits.max()
    shifted -= np.log(np.exp(shifted).sum())
    return shifted


def _divergence(truth: Array, found: Array) -> float:
    return abs(float((np.exp(truth) * (truth - found)).sum()))


def _pool(states: Array, inputs: Sequence[Input], pooling: str) -> Array:
    texts = np.split(states, np.cumsum([len(each.ids) for each in inputs])[:-1])
    return np.stack(
        [{"mean": text.mean(axis=0), "cls": text[0], "last": text[-1]}[pooling] for text in texts]
    )


def _cosines(truth: Array, found: Array) -> Array:
    truth, found = truth.astype(np.float64), found.astype(np.float64)
    lengths = np.linalg.norm(truth, axis=1) * np.linalg.norm(found, axis=1)
    cosines: Array = (truth * found).sum(axis=1) / np.maximum(lengths, 1e-300)
    return cosines


def _embedding_distance(true_pooled: Array, pooled: Array, true_states: Array, states: Array) -> Distance:
    cosine = round(float(_cosines(true_pooled, pooled).min()), 8)
    by_token = round(float(_cosines(true_states, states).mean()), 8)
    return Distance(
        {"cosine": cosine, "token_cosine": by_token},
        cosine > MIN_COSINE and by_token > MIN_TOKEN_COSINE,
        f"a cosine of {cosine:.6f} (worst embedding) and {by_token:.6f} (mean of single tokens)",
        f"over {MIN_COSINE} and {MIN_TOKEN_COSINE}",
    )


def _score_distance(truth: Array, scores: Array) -> Distance:
    difference = _rounded(np.abs(truth - scores).max())
    allowed = MAX_SCORE_ERROR * max(1.0, float(np.abs(truth).max()))
    text = f"a difference in scores of up to {difference:.2g}"
    return Distance({"score_difference": difference}, difference < allowed, text, f"under {allowed:.2g}")


def _rounded(value: float) -> float:
    """Further digits depend on the number of threads."""
    return float(f"{value:.2g}")

"""How far llama.cpp's answers lie from transformers', for each kind of model."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...convert.checkpoint.lazy import Array
from ...formats.mapped import ModelKind
from ...formats.proof import Answer, Input, Topic
from ...measure.metrics import cosines, kl_divergence, log_softmax

MAX_KL = 1e-4
# One wrong expert changes only the tokens that were sent to it, so there the worst token counts.
MAX_TOKEN_KL = 1e-3
PAST_WINDOW = 128
# The two sides round RoPE's angles differently, by an amount that grows with the position.
EXACT_POSITIONS = 16384
MIN_COSINE = 0.999
# Pooling averages faults away, so the tokens' own states are held to more.
MIN_TOKEN_COSINE = 0.9999
# Of the largest score, or of 1 if that is more.
MAX_SCORE_ERROR = 0.02
WHERE: dict[Topic, str] = {
    "prose": "",
    "chat": " in the chat",
    "added": " on the added tokens",
    "far": " at far positions",
    "image": " at the positions of an image",
}


@dataclass(frozen=True)
class Distance:
    """`text` gives the figures in words, and `bound` what a right mapping reaches.

    `error` is one figure that grows from zero. `late_kl` is the mean at the end of the prose, which alone
    lies past a sliding window.
    """

    figures: dict[str, float]
    close: bool
    text: str
    bound: str
    error: float
    late_kl: float = 0.0


def measure(
    kind: ModelKind, inputs: Sequence[Input], found: Sequence[Answer], expected: Sequence[Answer]
) -> Distance:
    if kind == "reranker":
        return _score_distance(expected, found)
    if kind == "embedding":
        return _embedding_distance(expected, found)
    by_topic: dict[Topic, list[float]] = defaultdict(list)
    for given, ours, theirs in zip(inputs, found, expected, strict=False):
        # A file may lack the rows that only pad the source's vocabulary.
        width = min(ours.rows.shape[1], theirs.rows.shape[1])
        for rows in zip(theirs.rows, ours.rows, strict=True):
            log_probabilities = [log_softmax(row[:width].astype(np.float64)) for row in rows]
            by_topic[given.topic].append(abs(kl_divergence(*log_probabilities)))
    farthest = max(position for given in inputs for position in (0, *given.positions))
    return _kl_distance(by_topic, farthest)


def _kl_distance(by_topic: dict[Topic, list[float]], farthest: int) -> Distance:
    bounds = dict.fromkeys(by_topic, MAX_KL) | {"far": MAX_KL * max(1, farthest / EXACT_POSITIONS) ** 2}
    found = {topic: _rounded(np.mean(values)) for topic, values in by_topic.items()}
    if "experts" in by_topic:
        bounds["experts"], found["experts"] = MAX_TOKEN_KL, _rounded(np.max(by_topic["experts"]))
    over = [topic for topic, kl in found.items() if not kl < bounds[topic]]
    shown = over[0] if over else "prose"
    if shown == "experts":
        text = f"a KL of {found[shown]:.2g} on the tokens of one expert"
    else:
        text = f"a mean KL of {found[shown]:.2g}{WHERE[shown]}"
    figures = {"kl" if topic == "prose" else f"{topic}_kl": kl for topic, kl in found.items()}
    return Distance(
        figures | {"median_kl": _rounded(np.median(by_topic["prose"]))},
        not over,
        text,
        f"under {bounds[shown]:.2g}",
        float(np.max(list(found.values()))),
        _rounded(np.mean(by_topic["prose"][-PAST_WINDOW:])),
    )


def _embedding_distance(reference: Sequence[Answer], found: Sequence[Answer]) -> Distance:
    pooled = (np.array([answer.pooled for answer in side], np.float64) for side in (reference, found))
    cosine = round(float(cosines(*pooled).min()), 8)
    by_token = round(float(cosines(_all_rows(reference), _all_rows(found)).mean()), 8)
    return Distance(
        {"cosine": cosine, "token_cosine": by_token},
        cosine > MIN_COSINE and by_token > MIN_TOKEN_COSINE,
        f"a cosine of {cosine:.6f} (worst embedding) and {by_token:.6f} (mean of single tokens)",
        f"over {MIN_COSINE} and {MIN_TOKEN_COSINE}",
        1 - min(cosine, by_token),
    )


def _score_distance(reference: Sequence[Answer], found: Sequence[Answer]) -> Distance:
    scores = _all_rows(reference)
    difference = _rounded(np.abs(scores - _all_rows(found)).max())
    allowed = MAX_SCORE_ERROR * max(1.0, float(np.abs(scores).max()))
    text = f"a difference in scores of up to {difference:.2g}"
    figures = {"score_difference": difference}
    return Distance(figures, difference < allowed, text, f"under {allowed:.2g}", difference)


def _all_rows(answers: Sequence[Answer]) -> Array:
    return np.array([row for answer in answers for row in answer.rows], np.float64)


def _rounded(value: float | np.floating) -> float:
    """Further digits depend on the number of threads."""
    return float(f"{value:.2g}")

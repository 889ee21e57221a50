"""How far llama.cpp's answers lie from transformers', for each kind of model."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ...convert.checkpoint.lazy import Array
from ...formats.mapped import ModelKind, predicts_tokens
from ...measure.metrics import cosines, kl_divergence, log_softmax
from ...runtime.model import Model
from .inputs import Input, Topic
from .plan import PAST_WINDOW

MAX_KL = 1e-4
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
}


@dataclass(frozen=True)
class Answer:
    """To one input: the compared logits, the token states, or one row of scores. `rows` is read once."""

    rows: Iterable[Array]
    pooled: Array | None = None


@dataclass(frozen=True)
class Distance:
    """`text` gives the figures in words, and `bound` what a right mapping reaches.

    `error` is one figure that grows from zero. With `mostly_close`, only a minority of tokens is off.
    `late_kl` is the mean at the end of the prose, which alone lies past a sliding window.
    """

    figures: dict[str, float]
    close: bool
    text: str
    bound: str
    error: float
    mostly_close: bool = False
    late_kl: float = 0.0


def runtime_answer(kind: ModelKind, model: Model, given: Input) -> Answer:
    if predicts_tokens(kind):
        return Answer(_logits(model, given))
    pooled = model.pooled(given.ids)
    if kind == "reranker":
        return Answer([pooled])
    return Answer(model.token_states(given.ids), pooled)


def measure(
    kind: ModelKind, inputs: Sequence[Input], found: Iterable[Answer], references: Sequence[Sequence[Answer]]
) -> list[Distance]:
    """Go through `found` once, and compare it with each of `references`. All have an answer to each input."""
    if not predicts_tokens(kind):
        answers = list(found)
        distance = _score_distance if kind == "reranker" else _embedding_distance
        return [distance(reference, answers) for reference in references]
    divergences: list[dict[Topic, list[float]]] = [defaultdict(list) for _ in references]
    for given, answer, *expected in zip(inputs, found, *references, strict=False):
        for logits, *rows in zip(answer.rows, *(each.rows for each in expected), strict=True):
            # A file may lack the rows that only pad the source's vocabulary.
            width = min(len(logits), len(rows[0]))
            ours = log_softmax(logits[:width].astype(np.float64))
            for by_topic, row in zip(divergences, rows, strict=True):
                theirs = log_softmax(row[:width].astype(np.float64))
                by_topic[given.topic].append(abs(kl_divergence(theirs, ours)))
    farthest = max(position for given in inputs for position in (0, *given.positions))
    return [_kl_distance(by_topic, farthest) for by_topic in divergences]


def _kl_distance(by_topic: dict[Topic, list[float]], farthest: int) -> Distance:
    bounds = dict.fromkeys(by_topic, MAX_KL) | {"far": MAX_KL * max(1, farthest / EXACT_POSITIONS) ** 2}
    means = {topic: _rounded(np.mean(values)) for topic, values in by_topic.items()}
    over = [topic for topic, mean in means.items() if not mean < bounds[topic]]
    shown = over[0] if over else "prose"
    figures = {"kl" if topic == "prose" else f"{topic}_kl": mean for topic, mean in means.items()}
    return Distance(
        figures | {"median_kl": _rounded(np.median(by_topic["prose"]))},
        not over,
        f"a mean KL of {means[shown]:.2g}{WHERE[shown]}",
        f"under {bounds[shown]:.2g}",
        float(np.max(list(means.values()))),
        all(np.median(by_topic[topic]) < bounds[topic] for topic in over),
        _rounded(np.mean(by_topic["prose"][-PAST_WINDOW:])),
    )


def _logits(model: Model, given: Input) -> Iterator[Array]:
    batches = (
        model.logits_at(given.ids, given.positions) if given.positions else model.logit_batches(given.ids)
    )
    wanted = set(given.compared_rows)
    rows = (row for batch in batches for row in batch)
    return (row[given.compared_logits] for number, row in enumerate(rows) if number in wanted)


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

"""How far a file's answers lie from the baseline's, over all texts and for each."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..convert.checkpoint.lazy import Array
from ..runtime.ggml import Floats
from .evaluation import BadResults, Evaluation
from .metrics import cosines, perplexity

# Log-probabilities wait on disk in 16 bits. Steps of this size add about 1e-8 to a KL.
STEP = np.float32(-(2**-11))
LAST_STEP = 2**16 - 1

# What a file's distance is, for a model that predicts tokens, for an embedder and for a reranker.
MEASURES = ("kl", "cosine", "score_difference")

ByRow = Mapping[str, Array]


@dataclass(frozen=True)
class KeptAnswers:
    """`predictions` has each row's top token, and the log-probability of its target."""

    evaluation: Evaluation
    batches: tuple[Path, ...]
    predictions: ByRow

    def perplexity(self, text: str | None = None) -> float:
        chosen = [text in (None, each) for each in self.evaluation.texts]
        return perplexity(self.predictions["target"][chosen])


def keep_answers(evaluation: Evaluation, answers: Iterable[Floats], folder: Path) -> KeptAnswers:
    paths: list[Path] = []
    predictions = []
    targets = iter(evaluation.targets if evaluation.predicts_tokens else ())
    for rows in answers:
        paths.append(folder / f"answers-{len(paths)}.npy")
        if evaluation.predicts_tokens:
            predictions.append(_predictions(rows, targets))
            np.save(paths[-1], np.minimum(rows / STEP + 0.5, LAST_STEP).astype(np.uint16))
        else:
            np.save(paths[-1], rows)
    return KeptAnswers(evaluation, tuple(paths), joined(predictions))


def compare_answers(baseline: KeptAnswers, answers: Iterable[Floats]) -> dict[str, Any]:
    return figures_of(baseline, compare_rows(baseline, answers))


def compare_rows(baseline: KeptAnswers, answers: Iterable[Floats]) -> ByRow:
    return joined(list(compare_batches(baseline, answers)))


def compare_batches(baseline: KeptAnswers, answers: Iterable[Floats]) -> Iterator[ByRow]:
    evaluation = baseline.evaluation
    targets = iter(evaluation.targets if evaluation.predicts_tokens else ())
    for expected, found in zip(map(np.load, baseline.batches), answers, strict=True):
        if expected.shape != found.shape:
            raise BadResults(f"It gives {found.shape[1]:,} values at a time, not {expected.shape[1]:,}.")
        if evaluation.predicts_tokens:
            yield {"kl": _divergences(expected, found), **_predictions(found, targets)}
        elif evaluation.kind == "embedding":
            yield {"cosine": cosines(expected, found)}
        else:
            yield {"score_difference": np.abs(expected - found).max(axis=1)}


def figures_of_baseline(baseline: KeptAnswers) -> dict[str, Any]:
    if not baseline.evaluation.predicts_tokens:
        return compare_answers(baseline, map(np.load, baseline.batches))
    return figures_of(baseline, {"kl": np.zeros(len(baseline.evaluation.texts)), **baseline.predictions})


def figures_of(baseline: KeptAnswers, by_row: ByRow) -> dict[str, Any]:
    if "top" in by_row:
        by_row = {**by_row, "top1": by_row["top"] == baseline.predictions["top"]}
    texts = np.array(baseline.evaluation.texts)
    by_text = {
        text: _summary({name: values[texts == text] for name, values in by_row.items()})
        for text in dict.fromkeys(baseline.evaluation.texts)
    }
    return _summary(by_row) | {"by_text": by_text}


def _summary(by_row: ByRow) -> dict[str, float]:
    if "kl" not in by_row:
        return {name: _rounded(values.mean()) for name, values in by_row.items()}
    divergences = by_row["kl"]
    return {
        "kl": _rounded(divergences.mean()),
        "kl_standard_error": _rounded(divergences.std() / math.sqrt(max(1, divergences.size - 1))),
        "kl_p99": _rounded(np.percentile(divergences, 99)),
        "top1": _rounded(by_row["top1"].mean()),
        "perplexity": round(perplexity(by_row["target"]), 3),
        "scored_tokens": divergences.size,
    }


def _predictions(rows: Floats, targets: Iterator[int]) -> dict[str, Array]:
    scores = [
        row[target] if 0 <= target < len(row) else np.nan for row, target in zip(rows, targets, strict=False)
    ]
    return {"top": rows.argmax(axis=1), "target": np.array(scores)}


def _divergences(steps: Array, found: Floats) -> Array:
    """Row by row, the temporaries stay in the processor's cache."""
    divergences = []
    for kept, row in zip(steps, found, strict=True):
        expected = kept * STEP
        probabilities = np.exp(expected)
        total = float(probabilities.sum())
        divergences.append(float((probabilities * (expected - row)).sum()) / total - math.log(total))
    return np.maximum(divergences, 0)


def joined(batches: Sequence[ByRow]) -> dict[str, Array]:
    return {name: np.concatenate([batch[name] for batch in batches]) for name in next(iter(batches), ())}


def _rounded(value: Any) -> float:
    return round(float(value), 6) + 0.0

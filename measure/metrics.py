"""How far two models' answers lie apart. Each function keeps the precision of its arguments."""

from typing import Any

import numpy as np

from ..convert.checkpoint.lazy import Array

TRAINED_PERPLEXITY = 0.01


def log_softmax(logits: Array) -> Array:
    """In place. Row by row, the temporaries stay in the processor's cache."""
    for row in np.atleast_2d(logits):
        row -= row.max()
        row -= np.log(np.exp(row).sum())
    return logits


def kl_divergence(expected: Array, found: Array) -> Any:
    """Between two rows of log-probabilities. Rounding can take it just under zero."""
    return (np.exp(expected) * (expected - found)).sum()


def cosines(expected: Array, found: Array) -> Array:
    """One for each pair of rows."""
    lengths = np.linalg.norm(expected, axis=1) * np.linalg.norm(found, axis=1)
    result: Array = (expected * found).sum(axis=1) / np.maximum(lengths, 1e-30)
    return result


def perplexity(log_probabilities: Any) -> float:
    """NaN stands for a token with nothing to predict."""
    return float(np.exp(min(-np.nanmean(log_probabilities, dtype=np.float64), 100)))


def predicts_prose(perplexity: float, vocabulary: int) -> bool:
    """What tells a trained model from a random one, whose perplexity is the vocabulary's size or more."""
    # Among a few hundred bytes, a good model cannot get down to a hundredth.
    return perplexity < max(TRAINED_PERPLEXITY * vocabulary, min(vocabulary / 4, 100))

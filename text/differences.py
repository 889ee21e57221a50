"""Comparing two tokenizers that one source offers."""

from itertools import pairwise

from ..core.tokenizer import Definition
from .engines.engine import Engine
from .samples import SENTENCES, beside_tokens, hard_texts, natural_texts

WORTH_A_FIGURE = 0.01


def compare(reference: Engine, other: Engine) -> str | None:
    """What `other` does differently, as the rest of a sentence about it; None if nothing."""
    named = SENTENCES | natural_texts()
    spellings = [token.text for token in reference.definition.added]
    texts = [*named.values(), *hard_texts(0), *beside_tokens(spellings, 0)]
    pairs = list(zip(reference.encode(texts, True), other.encode(texts, True), strict=True))
    wrong = sum(ours != theirs for ours, theirs in pairs)
    if not wrong:
        return None
    growth = {
        name: len(theirs) / max(len(ours), 1) - 1 for name, (ours, theirs) in zip(named, pairs, strict=False)
    }
    worst = max(growth, key=lambda name: abs(growth[name]))
    count = f"other ids on {wrong:,} of {len(texts):,} probes"
    if abs(growth[worst]) < WORTH_A_FIGURE:
        return f"gives {count}"
    direction = "more" if growth[worst] > 0 else "fewer"
    return f"gives {abs(growth[worst]):.0%} {direction} tokens on {worst}, and {count}"


def scores_fit_merges(scored: Definition, merged: Definition) -> bool:
    """Whether the merges are what a conversion makes of these scores, which can then stand for them."""
    if not merged.merges or scored.tokens != merged.tokens:
        return False
    made = [merged.ids[merge.replace(" ", "")] for merge in merged.merges if merge.count(" ") == 1]
    return max(made) < len(scored.scores) and scores_fall([scored.scores[token] for token in made])


def scores_fall(scores: list[float]) -> bool:
    return all(earlier >= later for earlier, later in pairwise(scores))

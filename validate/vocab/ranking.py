"""The order in which values of `pre` are tried: those that split as the source does, then the nearest."""

from collections.abc import Iterator, Sequence

import tokenizers

from ...convert.vocab.pre_tokenizers import PreTokenizer
from ...text.engines.fast import Step, assemble
from ...text.samples import hard_texts, natural_texts
from .outcome import NATURAL_BOUND, share_affected
from .rebuilt import steps_of, with_ascii_case
from .truth import Truth

# Each trial loads the whole vocabulary. A candidate that is further off than these has never won one.
NEAREST_TRIED = 4


def structural_matches(truth: Truth, candidates: Sequence[PreTokenizer]) -> Iterator[PreTokenizer]:
    own = _splitter(truth.tokenizer.definition.splitters)
    texts = [*natural_texts().values(), *hard_texts(0)[::4]]
    for pre in candidates:
        theirs = _splitter(steps_of(pre))
        if all(own.pre_tokenize_str(text) == theirs.pre_tokenize_str(text) for text in texts):
            yield pre


def nearest(truth: Truth, candidates: Sequence[PreTokenizer]) -> list[PreTokenizer]:
    """By the ids that the source's vocabulary gives under each one's patterns."""
    definition = truth.tokenizer.definition
    natural, hard = list(natural_texts().values()), hard_texts(0)[::2]
    own = truth.rebuilt.encoder(definition.splitters, definition.ignore_merges)
    expected_natural, expected_hard = own(natural, True), own(hard, True)
    encoders = {
        pre: truth.rebuilt.encoder(with_ascii_case(steps_of(pre)), pre.ignore_merges) for pre in candidates
    }

    def wrong(pre: PreTokenizer) -> int:
        return sum(a != b for a, b in zip(expected_hard, encoders[pre](hard, True), strict=True))

    def within_bound(pre: PreTokenizer) -> bool:
        pairs = zip(expected_natural, encoders[pre](natural, True), strict=True)
        return all(share_affected(expected, ids) < NATURAL_BOUND for expected, ids in pairs)

    ranked = sorted(candidates, key=wrong)
    return [pre for pre in ranked if within_bound(pre)][:NEAREST_TRIED] or ranked[:1]


def _splitter(steps: Sequence[Step]) -> "tokenizers.pre_tokenizers.PreTokenizer":
    return assemble(tokenizers.models.BPE(), (), steps).pre_tokenizer

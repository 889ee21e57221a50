"""The order in which values of `pre` are tried: those that split as the source does, then the nearest."""

import operator
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import tokenizers

from ...convert.vocab.pre_tokenizers import PreTokenizer
from ...core.tokenizer import Ids
from ...text.engines.fast import Step, assemble
from ...text.samples import hard_texts, natural_texts
from .outcome import NATURAL_BOUND
from .rebuilt import steps_of, with_ascii_case
from .reference_ids import ReferenceIds

Distance = Callable[[Ids, Ids], float]
Distances = dict[PreTokenizer, list[float]]

# Each candidate loads the whole vocabulary, so only the nearest few are tried.
NEAREST_TRIED = 4


def structural_matches(reference: ReferenceIds, candidates: Sequence[PreTokenizer]) -> Iterator[PreTokenizer]:
    own = _splitter(reference.tokenizer.definition.splitters)
    texts = [*natural_texts().values(), *hard_texts(0)[::4]]
    for pre in candidates:
        theirs = _splitter(steps_of(pre))
        if all(own.pre_tokenize_str(text) == theirs.pre_tokenize_str(text) for text in texts):
            yield pre


def nearest(
    reference: ReferenceIds, candidates: Sequence[PreTokenizer], probes: Sequence[str]
) -> list[PreTokenizer]:
    """By the ids that the source's vocabulary gives under each one's patterns."""
    definition = reference.tokenizer.definition
    own = reference.rebuilt.encoder(definition.splitters, definition.ignore_merges)
    encoders = {
        pre: reference.rebuilt.encoder(with_ascii_case(steps_of(pre)), pre.ignore_merges)
        for pre in candidates
    }

    def distances(pres: Sequence[PreTokenizer], texts: Sequence[str], distance: Distance) -> Distances:
        expected = own(texts, True)
        return {pre: list(map(distance, expected, encoders[pre](texts, True))) for pre in pres}

    def by_wrong_probes(pres: Sequence[PreTokenizer], texts: Sequence[str]) -> list[PreTokenizer]:
        wrong = distances(pres, texts, operator.ne)
        return sorted(pres, key=lambda pre: (sum(wrong[pre]), candidates.index(pre)))

    shares = distances(candidates, list(natural_texts().values()), _share_lost)
    admitted = [pre for pre in candidates if max(shares[pre]) < NATURAL_BOUND]
    if not admitted:
        return by_wrong_probes(candidates, probes[::4])[:1]
    return by_wrong_probes(by_wrong_probes(admitted, probes[::4])[:NEAREST_TRIED], probes)


def _share_lost(expected: Ids, actual: Ids) -> float:
    """Never more than the share that the gate would find affected, and much quicker to count."""
    return (Counter(expected) - Counter(actual)).total() / max(len(expected), 1)


def _splitter(steps: Sequence[Step]) -> "tokenizers.pre_tokenizers.PreTokenizer":
    return assemble(tokenizers.models.BPE(), (), steps).pre_tokenizer

"""Comparing libllama with the source, text by text, and explaining each difference or leaving it a fault."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from ...convert.vocab.entries import visible_tokens
from ...convert.vocab.size import tokens_in_use
from ...core.tokenizer import Ids
from ...formats.header import Header, Metadata
from ...formats.vocab import PREFIX
from ...runtime.vocab import Case, VocabRuntime
from ..limits.added_tokens import several_framing_tokens
from ..limits.catalogue import CATALOGUE
from ..limits.definition import Reading, Rewrite, RuntimeLimit
from .pair import VocabPair, VocabSource
from .reference_ids import reference_ids

# For each case that differs, the limits that explain it together. A fault has none.
Verdicts = Mapping[Case, tuple[RuntimeLimit, ...]]

# Taking one trigger out of a text can bring two characters together that make another.
PASSES = 2

# The one key under the tokenizer's prefix that belongs to the weights.
SEGMENT_TYPES = PREFIX + "token_type_count"


class Judge:
    """Loads the file at `path`, whose header is `header`. A file that does not load is `ChildFailed`."""

    def __init__(self, runtime: VocabRuntime, path: Path, header: Header, source: VocabSource) -> None:
        self.runtime = runtime
        self.reference = reference_ids(source.tokenizer)
        visible = visible_tokens(source.tokenizer.definition, source.table, source.roles)
        in_use = tokens_in_use(source.tokenizer, source.roles)
        self.pair = VocabPair(self.reference, header, runtime.load(path), visible, in_use)
        self._rewrites: list[tuple[RuntimeLimit, Rewrite]] = []
        self._readings: list[tuple[RuntimeLimit, Reading]] = []
        for limit in sorted(CATALOGUE, key=lambda limit: limit.order):
            if limit.rewrite and (rewrite := limit.rewrite(self.pair)):
                self._rewrites.append((limit, rewrite))
            if limit.reading and (reading := limit.reading(self.pair)):
                self._readings.append((limit, reading))
        self.answers: dict[Case, Ids | None] = {}

    def ids(self, cases: Sequence[Case]) -> list[Ids | None]:
        """The runtime's ids; None where it crashes."""
        fresh = [case for case in dict.fromkeys(cases) if case not in self.answers]
        self.answers.update(zip(fresh, self.runtime.tokenize(fresh), strict=True))
        return [self.answers[case] for case in cases]

    def reuse_answers(self, earlier: "Judge") -> None:
        """Keep the answers that libllama gave for another file, if it cannot tell the two apart."""
        if earlier.pair.loaded == self.pair.loaded and _read_keys(earlier.pair.header) == _read_keys(
            self.pair.header
        ):
            self.answers |= earlier.answers

    def explain(self, cases: Sequence[Case]) -> Verdicts:
        """Run the catalogue's experiments on the cases that differ. Those that agree are left out."""
        unframed = self._framed_by_outermost(cases)
        inner = self._explain([unframed.get(case, case) for case in cases])
        verdicts = {case: inner[case] for case in cases if case in inner and case not in unframed}
        for case, bare in unframed.items():
            is_fault = inner.get(bare) == ()
            verdicts[case] = () if is_fault else (several_framing_tokens, *inner.get(bare, ()))
        return verdicts

    def _framed_by_outermost(self, cases: Sequence[Case]) -> dict[Case, Case]:
        """Those that libllama frames with just the outermost of several tokens, each with its bare form."""
        before, after = self.reference.tokenizer.framing
        if max(len(before), len(after)) < 2:
            return {}
        bare = {case: case._replace(add_special=False) for case in cases if case.add_special}
        rows = zip(bare, self.ids(list(bare)), self.ids(list(bare.values())), strict=True)
        return {
            case: bare[case]
            for case, ids, inner in rows
            if inner is not None and ids == [*before[:1], *inner, *after[-1:]]
        }

    def _explain(self, cases: Sequence[Case]) -> Verdicts:
        verdicts: dict[Case, tuple[RuntimeLimit, ...]] = dict.fromkeys(self._differing(cases), ())
        verdicts |= self._read(list(verdicts))
        open_cases = {case: case for case, found in verdicts.items() if not found}
        for limit, rewrite in self._rewrites * PASSES:
            rewritten = {case: now._replace(text=rewrite(now)) for case, now in open_cases.items()}
            changed = {case: now for case, now in rewritten.items() if now != open_cases[case]}
            differing = dict.fromkeys(self._differing(list(changed.values())))
            read = self._read(list(differing))
            for case, now in changed.items():
                if now not in differing or now in read:
                    verdicts[case] = (limit, *read.get(now, ()))
            open_cases = {case: now for case, now in rewritten.items() if not verdicts[case]}
        return verdicts

    def _differing(self, cases: Sequence[Case]) -> list[Case]:
        rows = zip(cases, self.reference.ids(cases), self.ids(cases), strict=True)
        return [
            case
            for case, ids, actual in rows
            if ids != actual and not self.reference.parses_regardless(case, ids)
        ]

    def _read(self, cases: Sequence[Case]) -> dict[Case, tuple[RuntimeLimit, ...]]:
        actual = {case: ids for case, ids in zip(cases, self.ids(cases), strict=True) if ids is not None}
        found: dict[Case, tuple[RuntimeLimit, ...]] = {}
        for limit, experiment in self._readings:
            left = [case for case in actual if case not in found]
            if left:
                results = experiment(left, [actual[case] for case in left])
                found |= {case: (limit,) for case, holds in zip(left, results, strict=True) if holds}
        return found


def _read_keys(header: Header) -> Metadata:
    return {
        key: value
        for key, value in header.metadata.items()
        if key.startswith(PREFIX) and key != SEGMENT_TYPES
    }

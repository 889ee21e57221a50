"""The source's side of every comparison, remembered for as long as its tokenizer is in use."""

from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache

from ...core.tokenizer import Ids, Tokenizer
from ...runtime.vocab import Case
from ...text.added import any_of
from .rebuilt import RebuiltBpe

Encoder = Callable[[Sequence[str], bool], list[Ids]]


class ReferenceIds:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self._specials = {token.id: token.text for token in tokenizer.added_tokens if token.special}
        self.markup = any_of(self._specials.values())
        self._known: dict[Case, Ids] = {}

    def ids(self, cases: Sequence[Case]) -> list[Ids]:
        fresh = [case for case in dict.fromkeys(cases) if case not in self._known]
        for mode in {case[1:] for case in fresh}:
            share = [case for case in fresh if case[1:] == mode]
            rows = self.tokenizer.encode(
                [case.text for case in share], add_special=mode[0], parse_special=mode[1]
            )
            self._known.update(zip(share, rows, strict=True))
        return [self._known[case] for case in cases]

    def ids_by(self, encode: Encoder, cases: Sequence[Case]) -> list[Ids]:
        """What another encoder makes of the cases, in the source's framing."""
        before, after = self.tokenizer.framing
        found: dict[Case, Ids] = {}
        for parse_special in {case.parse_special for case in cases}:
            share = [case for case in cases if case.parse_special == parse_special]
            for case, ids in zip(share, encode([case.text for case in share], parse_special), strict=True):
                found[case] = [*before, *ids, *after] if case.add_special else ids
        return [found[case] for case in cases]

    def parses_regardless(self, case: Case, ids: Ids) -> bool:
        """A Unigram model matches `</s>` as a piece even with parsing off. No file is held to that."""
        before, after = map(len, self.tokenizer.framing) if case.add_special else (0, 0)
        inner = ids[before : len(ids) - after]
        return not case.parse_special and any(
            self._specials[t] in case.text for t in inner if t in self._specials
        )

    @cached_property
    def rebuilt(self) -> RebuiltBpe:
        return RebuiltBpe(self.tokenizer.definition)

    @cached_property
    def unmerged_tokens(self) -> list[int]:
        if self.tokenizer.definition.kind == "byte_bpe":
            return self.rebuilt.unmerged_tokens()
        return []


@lru_cache(maxsize=1)
def reference_ids(tokenizer: Tokenizer) -> ReferenceIds:
    return ReferenceIds(tokenizer)

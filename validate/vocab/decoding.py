"""The round trip in libllama: encode, decode, and encode again."""

from collections.abc import Sequence

from ...core.tokenizer import Ids
from ...runtime.vocab import Case
from ..limits.added_tokens import special_by_spelling
from ..limits.definition import RuntimeLimit
from ..limits.older_builds import cleaned_spaces, shows_cleaned_spaces
from ..limits.words import decoded_spaces
from .judge import Judge, Verdicts


def explain_decoding(judge: Judge, cases: Sequence[Case]) -> Verdicts:
    """A text must come back as it was, or as the source gives it back, since sources can be lossy."""
    size = len(judge.pair.definition.tokens)
    # Ids that the source does not have are a fault of the encoding, and are reported there.
    ids = {c: row for c, row in zip(cases, judge.ids(cases), strict=True) if row and max(row) < size}
    decoded = dict(zip(ids, judge.runtime.detokenize(list(ids.values())), strict=True))
    changed = [case for case in ids if decoded[case] != case.text]
    wanted = dict(
        zip(changed, judge.reference.tokenizer.decode([ids[case] for case in changed]), strict=True)
    )
    again = {case: Case(decoded[case]) for case in changed}
    # Only where the source gets its own ids back can the runtime be asked to.
    stable = {
        c for c, row in zip(changed, judge.reference.ids(list(again.values())), strict=True) if row == ids[c]
    }
    second = judge.explain([again[case] for case in changed if case in stable])
    verdicts = {case: second[again[case]] for case in changed if case in stable and again[case] in second}
    wrong = [case for case in changed if decoded[case] != wanted[case]]
    judge.ids([Case(texts[case]) for texts in (decoded, wanted) for case in wrong])  # One batch, not many.
    return verdicts | {case: _explain(judge, ids[case], decoded[case], wanted[case]) for case in wrong}


def _explain(judge: Judge, ids: Ids, decoded: str, wanted: str) -> tuple[RuntimeLimit, ...]:
    pair = judge.pair
    if pair.definition.kind in ("wordpiece", "unigram") and decoded.replace(" ", "") == wanted.replace(
        " ", ""
    ):
        ours, theirs = judge.ids([Case(decoded), Case(wanted)])
        if ours == theirs:
            return (decoded_spaces,)
    if shows_cleaned_spaces(pair, decoded, wanted):
        return (cleaned_spaces,)
    # A plain token that was made special is printed as it is spelled, ▁ and all.
    rest = [token for token in ids if token not in pair.retyped[True]]
    if rest != ids and judge.runtime.detokenize([rest]) == judge.reference.tokenizer.decode([rest]):
        return (special_by_spelling,)
    return ()

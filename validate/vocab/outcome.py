"""How one file fares on all the probes, with the rules that keep an inexact regex honest."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from difflib import SequenceMatcher

from ...core.tokenizer import Ids
from ...runtime.vocab import Case
from ...text.samples import natural_texts
from ..limits.byte_bpe import inexact_regex
from ..limits.definition import RuntimeLimit
from .decoding import explain_decoding
from .judge import Judge, Verdicts
from .probes import ProbeOptions, cases_of, probe_texts

# In each kind of natural text, an inexact regex must leave all but this share of the tokens as they are.
NATURAL_BOUND = 0.005


@dataclass(frozen=True)
class Outcome:
    """`ids` and `decoding` hold the cases that differ. `shares` are the tokens affected, by kind of text.

    `barred` limits would explain some faults, but they reach into a chat or too far into ordinary text.
    """

    cases: frozenset[Case]
    ids: Verdicts
    decoding: Verdicts
    shares: Mapping[str, float]
    barred: frozenset[RuntimeLimit]

    @property
    def faults(self) -> int:
        return sum(not found for verdicts in (self.ids, self.decoding) for found in verdicts.values())

    @property
    def inexact(self) -> bool:
        return any(inexact_regex in found for found in self.ids.values())

    @property
    def rank(self) -> tuple[int, ...]:
        """Lower is better."""
        return bool(self.faults), len({case.text for case in self.ids}), len(self.ids), len(self.decoding)


def measure(judge: Judge, options: ProbeOptions, *, brief: bool = False) -> Outcome:
    pair = judge.pair
    by_spelling = sorted({*pair.loaded.stop_ids, *pair.retyped[True], *pair.retyped[False]})
    spelled = [
        form.format(pair.spelling(token)) for token in by_spelling for form in ("{}", "a{}b", "a {} b")
    ]
    cases = cases_of(
        dict.fromkeys([*probe_texts(judge.reference, options), *spelled]), judge.reference, brief
    )
    verdicts = judge.explain(cases)
    natural = {kind: Case(text) for kind, text in natural_texts().items()}
    shares = {
        kind: share_affected(judge.reference.ids([case])[0], judge.ids([case])[0] or [])
        for kind, case in natural.items()
    }
    inexact = [shares[kind] for kind, case in natural.items() if inexact_regex in verdicts.get(case, ())]
    chats = set(options.chats)
    barred = {
        limit
        for case, found in verdicts.items()
        if case.text in chats
        for limit in found
        if not limit.allowed_in_chats
    }
    if max(inexact, default=0) >= NATURAL_BOUND:
        barred.add(inexact_regex)
    allowed = {case: found if barred.isdisjoint(found) else () for case, found in verdicts.items()}
    decoding = explain_decoding(judge, [case for case in cases if case == Case(case.text)])
    return Outcome(frozenset(cases), allowed, decoding, shares, frozenset(barred))


def share_affected(expected: Ids, actual: Ids) -> float:
    """The share of the source's tokens that the runtime does not give, or gives others between."""
    if expected == actual:
        return 0.0
    edits = SequenceMatcher(None, expected, actual, autojunk=False).get_opcodes()
    affected = sum(max(end - start, 1) for tag, start, end, _, _ in edits if tag != "equal")
    return affected / max(len(expected), 1)


def without_avoidable(outcome: Outcome, best: Outcome | None) -> Outcome:
    """No limit excuses a difference that the best encoding avoids without adding one of its own."""
    if best is None:
        return outcome
    shared = outcome.cases & best.cases

    def judged(own: Verdicts, alternative: Verdicts) -> Verdicts:
        if (alternative.keys() & shared) - own.keys():
            return own
        return {
            case: () if case in shared and case not in alternative else found for case, found in own.items()
        }

    ids = judged(outcome.ids, best.ids)
    # Decoding starts from the file's own ids, so it compares only where both encode alike.
    shared -= outcome.ids.keys() | best.ids.keys()
    return replace(outcome, ids=ids, decoding=judged(outcome.decoding, best.decoding))

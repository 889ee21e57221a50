"""Every probe gets the source's ids from libllama.

llama.cpp has tokenizers of its own, and a file only chooses among them. Some thousands of hard texts go
through both sides. A difference is excused only if an experiment on that very text shows that a known limit
of llama.cpp caused it.
"""

from collections import defaultdict
from collections.abc import Iterator

from pydantic import JsonValue

from ...core.child import ChildFailed
from ...formats.report import EFFECTS, Check, Effect, Example, Limit
from ...runtime.vocab import Case, KeepsCrashing
from ...text.samples import natural_texts
from ..definition import CheckDefinition
from ..limits.byte_bpe import inexact_regex
from ..subject import SharedWork, Source
from ..vocab.examples import fault_examples, ids_example, limits_met
from ..vocab.judge import Judge
from ..vocab.ordinary import lost_characters, ordinary_passages
from ..vocab.outcome import NATURAL_BOUND, Outcome
from ..vocab.probes import ProbeOptions
from ..vocab.probing import probe_counts, probe_status, probe_summary, run_probes, vocab_file, why_not_probed

NAME = "token_ids"
CHARACTERS_SHOWN = 6


def token_ids(source: Source, work: SharedWork) -> list[Check]:
    try:
        judge, outcome = work.get(run_probes)
        check = _compare(judge, outcome, source.probes)
    except ChildFailed as failure:
        crashes = []
        if isinstance(failure, KeepsCrashing):
            crashes.append(Example(text=failure.case.text[:400], cause=failure.cause))
        summary = why_not_probed(failure, source.tokenizer)
        check = Check(name=NAME, status="failed", summary=summary, examples=tuple(crashes), effect="chat")
    repairable = check.status == "failed" and work.get(vocab_file).is_repairable()
    return [check.model_copy(update={"repairable": repairable})]


def _compare(judge: Judge, outcome: Outcome, options: ProbeOptions) -> Check:
    effects = {case: _effect(judge, case, options) for case, found in outcome.ids.items() if not found}
    faults = sorted(
        effects, key=lambda case: (EFFECTS.index(effects[case]), len(case.text), case.add_special)
    )
    counts = probe_counts(outcome, outcome.ids)
    summary = probe_summary(counts, "get the source's ids", "get other ids than the source gives")
    shares: dict[str, JsonValue] = {kind: round(share, 5) for kind, share in outcome.shares.items()}
    in_worst = outcome.ids.get(Case(natural_texts()[max(outcome.shares, key=outcome.shares.__getitem__)]))
    most = round(max(outcome.shares.values()), 5)
    losses = _losses(judge)
    limits = [
        _with_rate(limit, outcome) for limit in limits_met(judge, outcome.ids, judge.explain, ids_example)
    ]
    return Check(
        name=NAME,
        status=probe_status(outcome.ids),
        summary=" ".join([summary, *_reach(outcome)]),
        figures={**counts, "seed": options.seed, "share_affected": most, "share_affected_by_kind": shares}
        | ({"in_ordinary_text": in_worst[0].name} if in_worst else {}),
        examples=fault_examples(judge, faults, judge.explain, ids_example),
        limits=tuple(_with_loss(limit, losses.get(limit.name, "")) for limit in limits),
        effect=effects[faults[0]] if faults else None,
    )


def _losses(judge: Judge) -> dict[str, str]:
    """By a limit's name, the characters of ordinary text that it takes from the model."""
    tokenizer = judge.reference.tokenizer
    losses = defaultdict[str, str](str)
    cases = [Case(text) for texts in ordinary_passages(tokenizer).values() for text in texts]
    for case, limits in judge.explain(cases).items():
        [expected] = judge.reference.ids([case])
        [actual] = judge.ids([case])
        for limit in limits[:1]:
            losses[limit.name] += lost_characters(tokenizer, expected, actual or [])
    return losses


def _with_loss(limit: Limit, lost: str) -> Limit:
    if not lost:
        return limit
    shown = " ".join(list(dict.fromkeys(lost))[:CHARACTERS_SHOWN])
    description = f"{limit.description} The model loses characters of ordinary text, such as {shown}."
    return limit.model_copy(update={"description": description, "ordinary": True, "material": True})


def _rate(outcome: Outcome) -> str:
    worst = max(outcome.shares, key=outcome.shares.__getitem__)
    if not outcome.shares[worst]:
        return "No token of the ordinary prose and code is affected."
    return f"Of the ordinary texts, {worst} is affected most: {outcome.shares[worst]:.2%} of its tokens."


def _reach(outcome: Outcome) -> Iterator[str]:
    if any(outcome.shares.values()):
        yield _rate(outcome)
    for limit in sorted(outcome.barred, key=lambda limit: limit.name):
        if limit == inexact_regex:
            yield f"The pre-tokenizer differs in a chat, or in over {NATURAL_BOUND:.1%} of ordinary text."
        else:
            yield f"{limit.description} That is not accepted in a chat."


def _with_rate(limit: Limit, outcome: Outcome) -> Limit:
    if limit.name != inexact_regex.name:
        return limit
    return limit.model_copy(update={"description": f"{limit.description} {_rate(outcome)}"})


def _effect(judge: Judge, case: Case, options: ProbeOptions) -> Effect:
    tokenizer = judge.reference.tokenizer
    marker = tokenizer.templates and tokenizer.token_id(case.text) in judge.pair.in_use
    if case == Case(case.text) and (marker or case.text in options.chats):
        return "chat"
    ordinary = not case.text or (case.parse_special and case.text in natural_texts().values())
    return "text" if ordinary else "rare"


CHECK = CheckDefinition(
    name=NAME,
    stage="vocabulary",
    order=1,
    revision=2,
    run=lambda subject, work: token_ids(subject.source, work),
)

"""The gate's checks of a vocabulary, for anyone's GGUF."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from pydantic import JsonValue

from ...convert.vocab.encoding import FILE_OVERRIDES
from ...convert.vocab.entries import Entries, vocab_entries
from ...core.child import ChildFailed
from ...core.events import step
from ...core.tokenizer import Tokenizer
from ...formats import vocab as keys
from ...formats.header import Header
from ...formats.header_reader import read_header
from ...formats.report import Check, Effect, Example, Limit, Status
from ...formats.vocab import TokenRoles
from ...recipes.tokenizer_table import TokenizerTable
from ...runtime.vocab import Case, KeepsCrashing, VocabRuntime
from ...text.samples import natural_texts
from .decoding import explain_decoding
from .entries import array, made_for_another, mismatches
from .examples import decoding_example, fault_examples, ids_example, limits_met
from .judge import Judge, Verdicts
from .limits import INEXACT_REGEX
from .outcome import NATURAL_BOUND, Outcome, measure, without_avoidable
from .probes import ProbeOptions
from .trial import ARCHITECTURE, Hearing, Trial, best_trial, finished_trials

CHECK_NAMES = ("token_ids", "round_trip", "vocab_entries")
EFFECTS: tuple[Effect, ...] = ("chat", "text", "rare")


def vocab_checks(
    path: Path, tokenizer: Tokenizer, table: TokenizerTable, *, roles: TokenRoles, options: ProbeOptions
) -> list[Check]:
    hearing = Hearing(tokenizer, table, roles, options)
    with step("Proving the vocabulary in llama.cpp"), VocabRuntime(options.threads) as runtime:
        header = read_header(path)
        entries = vocab_entries(tokenizer, table, roles, len(array(header, keys.TOKENS)))
        mendable = made_for_another(header, hearing, entries) is None
        best = cache(lambda: rival_trial(hearing, header, entries) if mendable else None)
        try:
            judge = Judge(runtime, path, header, tokenizer, table, roles)
            for trial in finished_trials(tokenizer).values():
                if trial.judge:
                    judge.take_over(trial.judge)
            outcome = measure(judge, options)
            if (outcome.ids or outcome.decoding) and (rival := best()):
                outcome = without_avoidable(outcome, rival.outcome)
            checks = [_token_ids(judge, outcome, options), _round_trip(judge, outcome)]
        except ChildFailed as failure:
            checks = _not_judged(failure, tokenizer)
        checks.append(_vocab_entries(header, hearing, entries))
        return [_with_advice(check, best) for check in checks]


def rival_trial(hearing: Hearing, header: Header, entries: Entries) -> Trial:
    """The best that ggufpress would write if no recipe forced its hand."""
    # For SentencePiece, a recipe's `pre` opens an encoding that is otherwise never chosen.
    kept = ["pre"] if hearing.tokenizer.definition.kind == "spm_bpe" else []
    table = hearing.table.model_copy(update={name: None for name in FILE_OVERRIDES if name not in kept})
    return best_trial(replace(hearing, table=table), entries, str(header.get(ARCHITECTURE, "llama")))


def _with_advice(check: Check, best: Callable[[], Trial | None]) -> Check:
    rival = best() if check.status == "failed" else None
    if rival is None or not (rival.passed or check.name == "vocab_entries"):
        return check
    return check.model_copy(update={"repairable": True})


def _status(verdicts: Verdicts) -> Status:
    return "passed" if not verdicts else "limited" if all(verdicts.values()) else "failed"


def _counts(outcome: Outcome, verdicts: Verdicts) -> dict[str, int]:
    failed = {case.text for case, found in verdicts.items() if not found}
    probes, differing = ({case.text for case in cases} for cases in (outcome.cases, verdicts))
    return {"probes": len(probes), "limited": len(differing - failed), "failed": len(failed)}


def _summary(counts: dict[str, int], right: str, wrong: str) -> str:
    if counts["failed"]:
        return f"{counts['failed']:,} of {counts['probes']:,} probes {wrong}."
    if counts["limited"]:
        rest = f"limits of llama.cpp explain the other {counts['limited']:,}"
        return f"{counts['probes'] - counts['limited']:,} probes {right}; {rest}."
    return f"All {counts['probes']:,} probes {right}."


def _token_ids(judge: Judge, outcome: Outcome, options: ProbeOptions) -> Check:
    effects = {case: _effect(judge, case, options) for case, found in outcome.ids.items() if not found}
    faults = sorted(
        effects, key=lambda case: (EFFECTS.index(effects[case]), len(case.text), case.add_special)
    )
    counts = _counts(outcome, outcome.ids)
    summary = _summary(counts, "get the source's ids", "get other ids than the source gives")
    shares: dict[str, JsonValue] = {kind: round(share, 5) for kind, share in outcome.shares.items()}
    most = round(max(outcome.shares.values()), 5)
    return Check(
        name="token_ids",
        status=_status(outcome.ids),
        summary=" ".join([summary, *_reach(outcome)]),
        figures={**counts, "seed": options.seed, "share_affected": most, "share_affected_by_kind": shares},
        examples=fault_examples(judge, faults, judge.explain, ids_example),
        limits=tuple(
            _with_rate(limit, outcome) for limit in limits_met(judge, outcome.ids, judge.explain, ids_example)
        ),
        effect=effects[faults[0]] if faults else None,
    )


def _rate(outcome: Outcome) -> str:
    worst = max(outcome.shares, key=outcome.shares.__getitem__)
    if not outcome.shares[worst]:
        return "No token of the ordinary prose and code is affected."
    return f"Of the ordinary texts, {worst} is affected most: {outcome.shares[worst]:.2%} of its tokens."


def _reach(outcome: Outcome) -> Iterator[str]:
    if any(outcome.shares.values()):
        yield _rate(outcome)
    for limit in sorted(outcome.barred, key=lambda limit: limit.name):
        if limit == INEXACT_REGEX:
            yield f"The pre-tokenizer differs in a chat, or in over {NATURAL_BOUND:.1%} of ordinary text."
        else:
            yield f"{limit.description} That is not accepted in a chat."


def _with_rate(limit: Limit, outcome: Outcome) -> Limit:
    if limit.name != INEXACT_REGEX.name:
        return limit
    return limit.model_copy(update={"description": f"{limit.description} {_rate(outcome)}"})


def _effect(judge: Judge, case: Case, options: ProbeOptions) -> Effect:
    tokenizer = judge.truth.tokenizer
    marker = tokenizer.templates and tokenizer.token_id(case.text) in judge.scene.in_use
    if case == Case(case.text) and (marker or case.text in options.chats):
        return "chat"
    ordinary = not case.text or (case.parse_special and case.text in natural_texts().values())
    return "text" if ordinary else "rare"


def _round_trip(judge: Judge, outcome: Outcome) -> Check:
    faults = sorted(
        (case for case, found in outcome.decoding.items() if not found), key=lambda case: len(case.text)
    )
    counts, explain = _counts(outcome, outcome.decoding), partial(explain_decoding, judge)
    return Check(
        name="round_trip",
        status=_status(outcome.decoding),
        summary=_summary(
            counts, "decode as they should and encode alike again", "do not come back as they should"
        ),
        figures=counts,
        examples=fault_examples(judge, faults, explain, decoding_example),
        limits=limits_met(judge, outcome.decoding, explain, decoding_example),
        effect="rare" if faults else None,
    )


def _not_judged(failure: ChildFailed, tokenizer: Tokenizer) -> list[Check]:
    if isinstance(failure, KeepsCrashing):
        summary, examples = (
            "llama.cpp keeps crashing on this vocabulary.",
            [Example(text=failure.case.text[:400], cause=failure.cause)],
        )
        if tokenizer.definition.kind == "spm_bpe" and tokenizer.token_id("<0x80>") is None:
            summary += " It has no byte tokens, and llama.cpp cannot do SentencePiece BPE without them."
    else:
        summary, examples = f"The vocabulary does not load. {failure.cause}", []
    return [
        Check(name="token_ids", status="failed", summary=summary, examples=tuple(examples), effect="chat"),
        Check(name="round_trip", status="not_run", summary=summary),
    ]


def _vocab_entries(header: Header, hearing: Hearing, entries: Entries) -> Check:
    found = sorted(mismatches(header, hearing, entries), key=lambda mismatch: EFFECTS.index(mismatch.effect))
    tokens, merges = len(entries.tokens), len(array(header, keys.MERGES))
    wrong = sum(mismatch.count for mismatch in found)
    lists = f"{tokens:,} tokens with their types" + (f" and {merges:,} merges" if merges else "")
    return Check(
        name="vocab_entries",
        status="failed" if found else "passed",
        summary=f"Entries that differ from the source: {wrong:,}. {found[0].cause}"
        if found
        else f"All {lists} are the source's.",
        figures={"tokens": tokens, "merges": merges, "failed": wrong},
        examples=tuple(Example(text=mismatch.text, cause=mismatch.cause) for mismatch in found),
        effect=found[0].effect if found else None,
    )

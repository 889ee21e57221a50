"""libllama decodes each probe's ids to its text, and encodes that text alike again.

Right ids are only half of a tokenizer. A file that drops or adds spaces when it decodes gives users other
text than the model wrote, and that text comes back as the next prompt.
"""

from functools import partial

from ...core.child import ChildFailed
from ...core.tokenizer import Tokenizer
from ...formats.report import Check, not_run
from ..definition import CheckDefinition
from ..subject import SharedWork
from ..vocab.decoding import explain_decoding
from ..vocab.examples import decoding_example, fault_examples, limits_met
from ..vocab.probing import probe_counts, probe_status, probe_summary, run_probes, vocab_file, why_not_probed

NAME = "round_trip"


def round_trip(tokenizer: Tokenizer, work: SharedWork) -> list[Check]:
    try:
        judge, outcome = work.get(run_probes)
    except ChildFailed as failure:  # `token_ids` has failed for it.
        return [not_run(NAME, why_not_probed(failure, tokenizer))]
    faults = [case for case, limits in outcome.decoding.items() if not limits]
    faults.sort(key=lambda case: len(case.text))
    counts = probe_counts(outcome, outcome.decoding)
    summary = probe_summary(
        counts, "decode as they should and encode alike again", "do not come back as they should"
    )
    explain = partial(explain_decoding, judge)
    try:
        examples = fault_examples(judge, faults, explain, decoding_example)
        limits = limits_met(judge, outcome.decoding, explain, decoding_example)
    except ChildFailed as failure:
        summary = why_not_probed(failure, tokenizer)
        return [Check(name=NAME, status="failed", summary=summary, effect="rare")]
    check = Check(
        name=NAME,
        status=probe_status(outcome.decoding),
        summary=summary,
        figures=counts,
        examples=examples,
        limits=limits,
        effect="rare" if faults else None,
        repairable=bool(faults) and work.get(vocab_file).is_repairable(),
    )
    return [check]


CHECK = CheckDefinition(
    name=NAME,
    stage="vocabulary",
    order=2,
    revision=1,
    run=lambda subject, work: round_trip(subject.source.tokenizer, work),
)

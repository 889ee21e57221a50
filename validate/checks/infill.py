"""libllama builds the source's fill-in-the-middle prompt from the file.

Editors send a prefix and a suffix, and llama.cpp joins them with the tokens that the header names. With a
token missing or in the wrong role, the model still writes code, but not the code that belongs in the gap.
"""

from collections.abc import Iterator

from ...formats.report import Check, Example
from ...text.chat.stops import describe
from ...text.infill import MARKER_SLOTS, Infill, infill_prompts
from ..chat.pair import ChatPair, Finding, compare_pair, first_examples, status_of
from ..definition import CheckDefinition
from ..limits.chat import INFILL_ORDER, INFILL_SPACE

NAME = "infill"
GAPS = (
    ('def remove_non_ascii(s: str) -> str:\n    """ ', "\n    return result\n"),
    ("x =", "  y"),
    ("total = sum(", ")"),
    ("if (ready) {\n\t", "\n}\n"),
    ("# Größe in Metern\nsize", " = 2"),
    ("", "print(depth)"),
    ("import os\n", ""),
)


def check_infill(pair: ChatPair) -> Check | None:
    wanted, found = pair.roles.infill, pair.file.infill
    if wanted is None:
        reason = "The file has infill tokens. Name the source's in a recipe's [infill] table."
        return Check(name=NAME, status="not_run", summary=reason) if found else None
    faults = list(_wrong_roles(pair, wanted))
    limits: list[Finding] = []
    if found:
        expected = infill_prompts(pair.source, wanted, GAPS)
        built = infill_prompts(pair.file.tokenizer, found, GAPS)
        cause = "The prompt differs: check BOS, the order of prefix and suffix, and the vocabulary."
        faults += [
            pair.example(ours, theirs, cause)
            for ours, theirs in zip(expected, built, strict=True)
            if ours != theirs
        ]
        limits = list(_server_limits(pair, wanted))
    end = f", and {describe(pair.source, [wanted.end])} stops generation" if wanted.end is not None else ""
    return Check(
        name=NAME,
        status=status_of(faults, limits),
        summary=faults[0].cause if faults else f"All {len(GAPS)} infill prompts get the source's ids{end}.",
        figures={"prompts": len(GAPS), "order": wanted.order, **wanted.slots, "end": wanted.end},
        examples=first_examples(faults),
        limits=pair.limits(limits),
        effect="chat" if faults else None,
        repairable=bool(faults),
    )


def _wrong_roles(pair: ChatPair, wanted: Infill) -> Iterator[Example]:
    loaded, tokens = pair.file.loaded, pair.source.definition.tokens
    for slot in MARKER_SLOTS:
        actual = loaded.special_ids.get(slot)
        if actual != (token := wanted.slots[slot]):
            has = "none" if actual is None else describe(pair.file.tokenizer, [actual])
            cause = f"{slot} should be {describe(pair.source, [token])}, and llama.cpp has {has}."
            yield Example(text=tokens[token], cause=cause)
    if wanted.end is not None and wanted.end not in loaded.stop_ids:
        cause = f"{describe(pair.source, [wanted.end])} ends an infill, but does not stop generation."
        yield Example(text=tokens[wanted.end], cause=cause)


def _server_limits(pair: ChatPair, infill: Infill) -> Iterator[Finding]:
    """/infill tokenizes the suffix as a text of its own, and puts the prefix first."""
    start = pair.file.framing[0]
    for gap, expected in zip(GAPS, infill_prompts(pair.source, infill, GAPS), strict=True):
        prefix, suffix = pair.file.encode(gap, parse_special=False)
        if [suffix] != pair.file.tokenizer.encode_continuation(gap[1:], parse_special=False):
            yield INFILL_SPACE, pair.example(expected, infill.prompt(start, prefix, suffix))
        if infill.order == "suffix-first":
            usual = Infill(infill.slots, infill.end, "prefix-first")
            yield INFILL_ORDER, pair.example(expected, usual.prompt(start, prefix, suffix))


CHECK = CheckDefinition(
    name=NAME,
    stage="chat",
    order=5,
    revision=1,
    run=lambda subject, work: compare_pair(
        NAME, work, check_infill, source_has_it=subject.source.roles.infill
    ),
)

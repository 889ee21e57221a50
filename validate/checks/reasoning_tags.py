"""Reasoning and tool tags keep their tokens, and reach the client.

A source often marks tags such as `<think>` as special, and llama.cpp does not print special tokens. A client
would then get the reasoning and the answer as one text, with nothing between them.
"""

from ...formats.report import Check, Example
from ..chat.pair import ChatPair, compare_pair, status_of
from ..definition import CheckDefinition

NAME = "reasoning_tags"


def check_reasoning_tags(pair: ChatPair) -> Check | None:
    tags, behaviour = pair.roles.tags, pair.roles.behaviour
    if not tags:
        return None
    faults = list(filter(None, (_fault(pair, tag) for tag in tags)))
    opens = " The template opens the reasoning block." if behaviour.turn.opens_reasoning else ""
    block = behaviour.reasoning
    return Check(
        name=NAME,
        status=status_of(faults, ()),
        summary=(faults[0].cause if faults else f"These keep their tokens and are printed: {' '.join(tags)}.")
        + opens,
        figures={
            "tags": [*tags],
            "reasoning": [block.opening, block.closing] if block else None,
            "template_opens_reasoning": behaviour.turn.opens_reasoning,
        },
        examples=tuple(faults),
        effect="chat" if faults else None,
        repairable=bool(faults),
    )


def _fault(pair: ChatPair, tag: str) -> Example | None:
    [expected], [actual] = (side.encode_continuation([tag]) for side in (pair.source, pair.file.tokenizer))
    if actual != expected:
        return pair.example(expected, actual, f"{tag} is split otherwise than in the source: check its type.")
    if tag.strip() not in pair.file.runtime.detokenize([actual], special=False)[0]:
        return pair.example(expected, actual, f"{tag} vanishes from the output, since it is typed CONTROL.")
    return None


CHECK = CheckDefinition(
    name=NAME,
    stage="chat",
    order=4,
    revision=1,
    run=lambda subject, work: compare_pair(
        NAME, work, check_reasoning_tags, source_has_it=subject.source.roles.tags
    ),
)

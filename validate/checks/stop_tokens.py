"""libllama stops where the source does, and not in the middle of ordinary text.

GGUF has no list of stop tokens. llama.cpp derives one from a few slots in the header and from the spellings
that it knows, so the only way to know the list is to load the file and ask.
"""

from collections.abc import Sequence

from ...formats.report import Check, Example
from ...text.chat.conversations import THINKING_ON, assistant, user
from ...text.chat.dialect import ANSWER, QUESTION, THOUGHT
from ...text.chat.reasoning import after_question
from ...text.chat.render import Chat, Renderer
from ...text.chat.stops import STOP_SPELLINGS, describe
from ...text.infill import EXTRAS
from ..chat.pair import ChatPair, Finding, compare_pair, status_of
from ..chat.replies import call_text, reply_ids, thinking_text
from ..definition import CheckDefinition
from ..limits.chat import STOP_BY_SPELLING, STOP_SLOTS

NAME = "stop_tokens"
THOUGHT_FIELDS = ("reasoning_content", "reasoning", "thinking")
SPELLINGS = STOP_SPELLINGS.union(*EXTRAS.values())


def check_stop_tokens(pair: ChatPair) -> Check | None:
    wanted, actual, tokens = pair.roles.stops, pair.file.loaded.stop_ids, pair.file.definition.tokens
    if not wanted.reasons:
        return None
    missing = [token for token in wanted.reasons if token not in actual]
    extra = sorted(token for token in actual - wanted.reasons.keys() if token < len(tokens))
    by_spelling = [token for token in extra if tokens[token] in SPELLINGS]
    markup = {token.id for token in pair.source.added_tokens if token.special} - pair.roles.tokens.visible
    markup |= {*pair.roles.infill.slots.values()} if pair.roles.infill else set()
    # Any file has some ids left over once the slots run out, but the one that ends an answer is never one.
    excused = len(missing) <= len(wanted.left_over) and next(iter(wanted.reasons)) in actual

    faults = [
        _example(pair, token, f"does not stop generation, though {wanted.reasons[token]}")
        for token in missing
        if not excused
    ] + [
        _example(pair, token, "stops generation, but is text in the source: check the eos, eot and eom ids")
        for token in extra
        if token not in by_spelling and token not in markup
    ]
    faults += [
        _example(pair, token, "stops generation, but the model writes it in the middle of a reply")
        for token in _inside_replies(pair, [token for token in extra if token in markup])
    ]
    limits: list[Finding] = [(STOP_SLOTS, _example(pair, token)) for token in missing if excused]
    limits += [(STOP_BY_SPELLING, _example(pair, token)) for token in by_spelling if token not in markup]

    stopping = [token for token in wanted.reasons if token in actual]
    sentences = [faults[0].cause if faults else f"Generation stops at {describe(pair.source, stopping)}."]
    if missing and excused:
        sentences.append(f"No slot is left for {describe(pair.source, missing)}.")
    if by_spelling:
        sentences.append(
            f"llama.cpp also stops at {describe(pair.file.tokenizer, by_spelling)}, "
            "as it does in every model."
        )
    return Check(
        name=NAME,
        status=status_of(faults, limits),
        summary=" ".join(sentences),
        figures={"stopping": [*stopping], "not_stopping": [*missing], "by_spelling": [*by_spelling]},
        examples=tuple(faults),
        limits=pair.limits(limits),
        effect="chat" if faults else None,
        repairable=bool(faults),
    )


def _inside_replies(pair: ChatPair, tokens: Sequence[int]) -> list[int]:
    """Those that stand before the end of a reply with reasoning or a tool call, in the source's template."""
    source, behaviour = pair.source, pair.roles.behaviour
    if not tokens or not source.templates:
        return []
    with Renderer(source.templates, source.special_tokens) as renderer:
        texts = [call_text(renderer, behaviour), behaviour.reasoning and thinking_text(renderer, behaviour)]
        # Some templates close the turn after a thought, and open another for the answer.
        thinking = assistant(ANSWER, **dict.fromkeys(THOUGHT_FIELDS, THOUGHT))
        turn = after_question(renderer, Chat([user(QUESTION), thinking], None, False, THINKING_ON))
        texts.append(turn.partition(THOUGHT)[2].partition(ANSWER)[0])
    written = {token for text in texts if text for token in reply_ids(source, pair.roles, text)}
    return [token for token in tokens if token in written]


def _example(pair: ChatPair, token: int, fault: str = "") -> Example:
    known = pair.source if token < len(pair.source.definition.tokens) else pair.file.tokenizer
    text = known.definition.tokens[token]
    cause = f"{describe(known, [token])} {fault}." if fault else ""
    return Example(text=text, cause=cause, source_ids=(token,), source_pieces=(text,))


CHECK = CheckDefinition(
    name=NAME,
    stage="chat",
    order=3,
    revision=2,
    run=lambda subject, work: compare_pair(
        NAME, work, check_stop_tokens, source_has_it=subject.source.roles.stops.reasons
    ),
)

"""How a template lays out the assistant's turn: the part that a model generates."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from ...core.tokenizer import AddedToken
from .conversations import THINKING_ON, TIDES, assistant, user
from .dialect import ANSWER, ARGUMENT, QUESTION, Dialect, calling
from .markup import Markup, shared_length, tag_pair
from .reasoning import Reasoning, after_question, thoughtful_turn
from .render import Chat, Renderer
from .stops import STOP_SPELLINGS

ASKING = Chat([user(QUESTION)])


@dataclass(frozen=True)
class Turn:
    """`header` lies between a question and what the model generates, and `footer` follows an answer.

    `earlier_end` is the first token after an answer in the history, where `footer` may not be.
    With `answer_end` and `call_ends` the model hands the turn back. `call_tags` mark up its tool calls.
    """

    header: str = ""
    footer: str = ""
    earlier_end: str = ""
    answer_end: int | None = None
    call_ends: tuple[int, ...] = ()
    call_tags: tuple[str, ...] = ()
    opens_reasoning: bool = False
    # The tags that the template's instructions on tools tell the model to write.
    told_tags: tuple[str, ...] = ()


def find_turn(
    renderer: Renderer, markup: Markup, dialect: Dialect, reasoning: Reasoning | None, eos: Collection[int]
) -> Turn:
    prompt = after_question(renderer, ASKING)
    thinking_prompt = after_question(renderer, Chat(ASKING.messages, variables=THINKING_ON))
    finished = after_question(renderer, Chat([user(QUESTION), assistant(ANSWER)], None, False))
    header = _before_block(markup.shared_start(prompt, finished), reasoning)
    footer = finished.partition(ANSWER)[2]
    continued = after_question(renderer, Chat([user(QUESTION), assistant(ANSWER), user(QUESTION)]))
    earlier = markup.tokens(continued.partition(ANSWER)[2].partition(QUESTION)[0])
    inside = after_question(renderer, thoughtful_turn()).partition(ANSWER)[0].removeprefix(header)
    answer_end = _answer_end(markup.tokens(footer), earlier, inside, eos)

    calls = _calls(renderer, dialect)
    with_tools = after_question(renderer, Chat(ASKING.messages, [TIDES]))
    usual = markup.tags(renderer.text(ASKING) + finished + markup.shared_start(with_tools, calls))
    written = [t for t in markup.tokens(calls) if t.id != answer_end and t.id not in eos]
    # A token that closes each call may look like the turn's end, so only a known spelling is believed.
    closing = markup.tags(calls.rpartition(ARGUMENT)[2])
    ends = [t for t in written if t.text in STOP_SPELLINGS and t.text in closing and t.text not in usual]
    tags = [t.text for t in written if t.text not in usual and t.text not in STOP_SPELLINGS]
    told = _told_to_write(renderer, markup, usual)
    if not dialect.shows_calls:
        tags = [tag for tag in told if tag in markup.added and tag not in STOP_SPELLINGS]
    return Turn(
        header,
        footer,
        earlier[0].text if earlier else "",
        answer_end,
        tuple(dict.fromkeys(token.id for token in ends)),
        tuple(dict.fromkeys(tags)),
        reasoning is not None and (reasoning.is_open(prompt) or reasoning.is_open(thinking_prompt)),
        tuple(told),
    )


def _told_to_write(renderer: Renderer, markup: Markup, usual: Collection[str]) -> list[str]:
    """Tags that stand inside a sentence, as in "respond with <|tool_call|>", once there are tools."""
    prompt = renderer.text(Chat(ASKING.messages, [TIDES]))
    tags = dict.fromkeys(tag for tag in markup.tags(prompt) if tag not in usual)
    in_sentence = [tag for tag in tags if re.search(rf"[a-z] {re.escape(tag)}", prompt)]
    return [tag for tag in tags if tag_pair(tag)[0] in in_sentence]


def _before_block(header: str, reasoning: Reasoning | None) -> str:
    if reasoning is None:
        return header
    header = header.partition(reasoning.opening)[0]
    if header.rstrip().endswith(reasoning.closing):
        return header.rstrip().removesuffix(reasoning.closing)
    return header


def _answer_end(
    last: list[AddedToken], earlier: list[AddedToken], inside: str, eos: Collection[int]
) -> int | None:
    """The first token after an answer, unless that is mere markup on the way to an EOS.

    An EOS that follows only the chat's last answer comes too late: the model ends earlier ones without it.
    """
    declared = [token.id for token in last[: shared_length(last, earlier)] if token.id in eos]
    if declared:
        return declared[0]
    # What also stands before the answer, such as the end of a thought, must not stop the model.
    candidates = [token for token in last or earlier[:1] if token.id in eos or token.text not in inside]
    if candidates:
        return min(candidates, key=lambda token: not token.special).id
    return None


def _calls(renderer: Renderer, dialect: Dialect) -> str:
    """A turn of two calls if the template allows it, since some close the turn only after a second one."""
    texts = (after_question(renderer, dialect.adapt(calling(count))) for count in (2, 1))
    return next(filter(None, texts), "") if dialect.shows_calls else ""

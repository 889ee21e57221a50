"""How a template lays out the assistant's turn: the part that a model generates."""

from collections.abc import Collection
from dataclasses import dataclass

from ...core.tokenizer import AddedToken
from .conversations import THINKING_ON, assistant, user
from .dialect import ANSWER, ARGUMENT, QUESTION, Dialect, calling
from .markup import Markup, shared_length
from .reasoning import Reasoning, after_question
from .render import Chat, Renderer


@dataclass(frozen=True)
class Turn:
    """`header` lies between a question and what the model generates, and `footer` follows an answer.

    `answer_end` and `call_end` are the tokens with which the model hands the turn back.
    """

    header: str = ""
    footer: str = ""
    answer_end: int | None = None
    call_end: int | None = None
    call_tags: tuple[str, ...] = ()
    opens_reasoning: bool = False


def find_turn(
    renderer: Renderer, markup: Markup, dialect: Dialect, reasoning: Reasoning | None, eos: Collection[int]
) -> Turn:
    question = [user(QUESTION)]
    prompts = [after_question(renderer, Chat(question, variables=switch)) for switch in ({}, THINKING_ON)]
    finished = after_question(renderer, Chat([*question, assistant(ANSWER)], add_generation_prompt=False))
    header = markup.shared_start(prompts[0], finished)
    for tag in (reasoning.opening, reasoning.closing) if reasoning else ():
        # A closing tag may be the one that ends every message, the question included.
        if reasoning and (tag == reasoning.opening or header.rstrip().endswith(tag)):
            header = header.partition(tag)[0]
    footer = finished.partition(ANSWER)[2]
    continued = after_question(renderer, Chat([*question, assistant(ANSWER), user(QUESTION)]))
    answer_end = _answer_end(markup.tokens(footer), markup.tokens(continued.partition(ANSWER)[2]), eos)

    calls = _calls(renderer, dialect)
    ends = {*eos, answer_end}
    call_end = _call_end(markup, calls, ends)
    usual = markup.tags(renderer.text(Chat(question)) + finished)
    tags = markup.tokens(calls.removeprefix(markup.shared_start(header, calls)))
    return Turn(
        header,
        footer,
        answer_end,
        call_end,
        tuple(dict.fromkeys(t.text for t in tags if t.text not in usual and t.id not in {*ends, call_end})),
        reasoning is not None and any(map(reasoning.is_open, prompts)),
    )


def _answer_end(last: list[AddedToken], earlier: list[AddedToken], eos: Collection[int]) -> int | None:
    """Markup may lie between an answer and its EOS. But one that only ends the whole chat comes too late."""
    candidates = [token.id for token in last[: shared_length(last, earlier)] if token.id in eos]
    candidates += [token.id for token in sorted(last, key=lambda token: not token.special)]
    return candidates[0] if candidates else None


def _calls(renderer: Renderer, dialect: Dialect) -> str:
    """A turn of two calls if the template allows it, since some close the turn only after a second one."""
    if not dialect.shows_calls:
        return ""
    texts = (after_question(renderer, dialect.adapt(calling(count))) for count in (2, 1))
    return next(filter(None, texts), "")


def _call_end(markup: Markup, calls: str, ends: Collection[int | None]) -> int | None:
    """A token that ends the turn in place of the usual one, and does not merely close each call."""
    tokens = markup.tokens(calls.rpartition(ARGUMENT)[2])
    if len(tokens) != 1 or tokens[0].id in ends or not tokens[0].special:
        return None
    [token] = tokens
    # Where answers have no end token either, the model ends its turn by opening the next one.
    return token.id if None not in ends and calls.count(token.text) == 1 else None

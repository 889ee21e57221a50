"""Finding a model's thinking block from what its template does."""

from dataclasses import dataclass, replace

from .conversations import THINKING_OFF, THINKING_ON, TIDES, assistant, user
from .dialect import ANSWER, QUESTION, THOUGHT, Dialect, calling
from .markup import Markup, tag_pair
from .render import Chat, Renderer

MAX_CANDIDATES = 64


@dataclass(frozen=True)
class Reasoning:
    """A block is `opening`, `padding`, the thought, `padding`, `closing`; then `gap` leads to the answer."""

    opening: str
    closing: str
    padding: str = "\n"
    gap: str = "\n\n"
    # Tags that a model is told to put around its answer, once it has thought.
    around_answer: tuple[str, str] = ("", "")

    def is_open(self, text: str) -> bool:
        """Whether the text ends inside a block."""
        _, opening, rest = text.rpartition(self.opening)
        return bool(opening) and self.closing not in rest


@dataclass(frozen=True)
class Switch:
    """The template's own variable for thinking."""

    name: str
    default: bool


def find_switch(renderer: Renderer) -> Switch | None:
    def prompt(**variables: bool) -> str:
        return renderer.text(Chat([user(QUESTION)], variables=variables))

    for name in THINKING_ON:
        on = prompt(**{name: True})
        off = prompt(**{name: False})
        if on and off and on != off:
            return Switch(name, default=prompt() != off)
    return None


def find_reasoning(
    renderer: Renderer, markup: Markup, dialect: Dialect, named: tuple[str, str] | None
) -> Reasoning | None:
    found = (
        _written_around_thought(renderer, markup, dialect)
        or _added_to_prompt(renderer, markup)
        or _shown_by_history(renderer, markup)
        or _asked_for_in_prompt(renderer, markup)
    )
    if named and (found is None or (found.opening, found.closing) != named):
        return Reasoning(*named)
    return found


def after_question(renderer: Renderer, chat: Chat) -> str:
    """Some templates render nothing without tools."""
    text = renderer.text(chat) or renderer.text(replace(chat, tools=[TIDES]))
    return text.partition(QUESTION)[2]


def thoughtful_turn() -> Chat:
    return _finished(ANSWER, reasoning_content=THOUGHT, reasoning=THOUGHT)


def _finished(content: object, **more: str) -> Chat:
    return Chat([user(QUESTION), assistant(content, **more)], None, False, THINKING_ON)


def _written_around_thought(renderer: Renderer, markup: Markup, dialect: Dialect) -> Reasoning | None:
    """The template is given a thought, in each way that templates take one, and writes it out."""
    as_parts = [{"type": "thinking", "thinking": THOUGHT}, {"type": "text", "text": ANSWER}]
    chats = [
        thoughtful_turn(),
        replace(dialect.adapt(calling(reasoning_content=THOUGHT)), variables=THINKING_ON),
        _finished(as_parts),
    ]
    prompt = after_question(renderer, Chat([user(QUESTION)], variables=THINKING_ON))
    plain = after_question(renderer, _finished(ANSWER)).partition(ANSWER)[0]
    for chat in chats:
        before, thought, after = after_question(renderer, chat).partition(THOUGHT)
        before_tags = markup.tags(before)
        after_tags = markup.tags(after.partition(ANSWER)[0])
        if not (thought and before_tags and after_tags) or before.endswith(("'", '"')):
            continue
        closing = after_tags[0]
        lead = before.removeprefix(markup.shared_start(before, prompt)).strip()
        opening = tag_pair(closing)[0] if closing[1] == "/" else ""
        if opening not in before_tags:
            opening = lead or before[before.rindex(before_tags[-1]) :].strip()
            if opening in plain:
                continue
        gap = _gap(after.partition(closing)[2], plain.removeprefix(markup.shared_start(plain, prompt)))
        return Reasoning(opening, closing, before.rpartition(opening)[2], gap)
    return None


def _gap(after_block: str, lead: str) -> str:
    """What a block adds before the `lead` of every answer: whitespace, or the header of a new message."""
    gap, answer, _ = after_block.partition(ANSWER)
    if answer and lead.strip() and gap.endswith(lead):
        return gap.removesuffix(lead)
    return after_block[: len(after_block) - len(after_block.lstrip())]


def _added_to_prompt(renderer: Renderer, markup: Markup) -> Reasoning | None:
    """The generation prompt opens or closes a block that a finished turn does not have."""
    finished = Chat([user(QUESTION), assistant(ANSWER), user("?")], add_generation_prompt=False)
    history = after_question(renderer, finished)
    if not history:
        return None
    usual = markup.tags(history)
    spelled = "".join(renderer.templates.values())
    for switch in (THINKING_ON, THINKING_OFF):
        prompt = after_question(renderer, Chat([user(QUESTION)], variables=switch))
        for tag in markup.tags(prompt):
            pair = tag_pair(tag)
            paired = tag[1:-1].isalpha() or all(each in markup.added or each in spelled for each in pair)
            if tag not in usual and paired:
                return Reasoning(*pair)
    return None


def _shown_by_history(renderer: Renderer, markup: Markup) -> Reasoning | None:
    """In an earlier answer, the template drops what a pair of tags encloses, or writes the pair empty."""
    spelled = dict.fromkeys(markup.tags("".join(renderer.templates.values())))
    for opening, closing in [tag_pair(tag) for tag in spelled if tag[1:2] == "/"][:MAX_CANDIDATES]:
        earlier = assistant(f"{opening}{THOUGHT}{closing}{ANSWER}")
        text = after_question(renderer, Chat([user(QUESTION), earlier, user("?")]))
        if ANSWER in text and (THOUGHT not in text or opening + closing in text.partition(THOUGHT)[0]):
            return Reasoning(opening, closing)
    return None


def _asked_for_in_prompt(renderer: Renderer, markup: Markup) -> Reasoning | None:
    """With thinking on, an instruction names a pair of tags, and perhaps a second for the answer."""
    on, off = (
        markup.tags(renderer.text(Chat([user(QUESTION)], variables=switch)))
        for switch in (THINKING_ON, THINKING_OFF)
    )
    pairs = dict.fromkeys(tag_pair(tag) for tag in on if tag not in off)
    named = [pair for pair in pairs if all(tag in on for tag in pair)]
    if not off or not named:
        return None
    return Reasoning(*named[0], padding="", gap="", around_answer=named[1] if named[1:] else ("", ""))

"""The start of one answer from each quant, for people to read beside its figures."""

from ...core.child import ChildFailed
from ...core.tokenizer import Ids
from ...formats.output import Output
from ...runtime.model import open_model
from ...text.chat.conversations import THINKING_OFF, user
from ...text.chat.render import Chat, Renderer
from ..subject import SharedWork, Subject

QUESTION, OPENING = "Why is the sky blue?", "The sky is blue because"
ANSWER_TOKENS = 32


def sample_prompt(subject: Subject, _: SharedWork) -> tuple[str, Ids]:
    """What is asked, and the ids that ask it."""
    tokenizer = subject.source.tokenizer
    if tokenizer.templates:
        with Renderer(tokenizer.templates, tokenizer.special_tokens) as renderer:
            for variables in (THINKING_OFF, {}):
                text = renderer.text(Chat([user(QUESTION)], variables=variables))
                if text:
                    return QUESTION, tokenizer.encode([text])[0]
    return OPENING, tokenizer.encode([OPENING], add_special=True)[0]


def sample_answer(output: Output, question: str, ids: Ids, threads: int) -> dict[str, str]:
    try:
        with open_model(
            output.paths, threads=threads, exact=False, context=len(ids) + ANSWER_TOKENS
        ) as model:
            generation = model.generate(ids, ANSWER_TOKENS)
    except ChildFailed:  # Whether a file runs is for `loads` and `chat_stops` to say.
        return {}
    return {"question": question, "answer": generation.text + ("" if generation.stopped else "…")}

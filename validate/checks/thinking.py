"""Through /v1/chat/completions, reasoning comes back apart from the answer, and its switch works.

llama-server learns from the template how to cut the reasoning out of a reply, and it can learn that wrongly.
A stub model is made to write a thought and an answer as the source's template would, so the check needs no
weights.
"""

from collections.abc import Mapping
from typing import Any

from pydantic import JsonValue

from ...formats.report import Check
from ...runtime.server import Refusal
from ...text.chat.conversations import THINKING_ON, user
from ...text.chat.dialect import ANSWER, QUESTION, THOUGHT
from ...text.chat.reasoning import Switch, thoughtful_turn
from ...text.chat.render import Chat, Renderer
from ..chat.pair import ChatPair
from ..chat.replies import reply_ids, thinking_text
from ..chat.served import DATES, Served, compare_served
from ..definition import CheckDefinition
from ..limits.jobs import THOUGHTS_IN_ANSWER

NAME = "thinking"


def check_thinking(pair: ChatPair, served: Served, renderer: Renderer) -> Check:
    behaviour, sentences = pair.roles.behaviour, []
    figures: dict[str, JsonValue] = {}
    switch = behaviour.switch
    if switch:
        if not _switch_works(pair, served, renderer, switch):
            summary = f"In llama-server, {switch.name} does not give the source's prompts for thinking."
            return Check(name=NAME, status="failed", summary=summary, effect="chat")
        sentences.append(f"{switch.name} switches thinking on and off.")
        figures |= {"switch": switch.name, "on_by_default": _is_on_by_default(served, switch)}
    if not behaviour.reasoning or not (text := thinking_text(renderer, behaviour)):
        return Check(name=NAME, status="passed", summary=" ".join(sentences), figures=figures)

    asking = Chat([user(QUESTION)], variables=THINKING_ON)
    message = served.message(asking, reply_ids(pair.source, pair.roles, text))
    figures["apart"] = _is_apart(message)
    if figures["apart"]:
        sentences.append("Reasoning comes back in reasoning_content, apart from the answer.")
        return Check(name=NAME, status="passed", summary=" ".join(sentences), figures=figures)
    sentences.append("Reasoning does not come back apart from the answer.")
    if isinstance(message, Refusal):
        limit = THOUGHTS_IN_ANSWER.in_ordinary_use(f"It may fail on it: {message.last_line}", material=True)
    elif THOUGHT in renderer.text(thoughtful_turn()):
        limit = THOUGHTS_IN_ANSWER.in_ordinary_use("", material=True)
    else:  # The server learns the tags from the template. transformers, too, gives its user one text.
        limit = THOUGHTS_IN_ANSWER.in_ordinary_use(
            "The model's own template does not mark it.", material=False
        )
    return Check(name=NAME, status="limited", summary=" ".join(sentences), figures=figures, limits=(limit,))


def _switch_works(pair: ChatPair, served: Served, renderer: Renderer, switch: Switch) -> bool:
    for value in (True, False):
        prompt = served.prompt(Chat([user(QUESTION)], variables={switch.name: value}))
        wanted = renderer.text(Chat([user(QUESTION)], variables={**DATES, switch.name: value}))
        if prompt != pair.file.without_framing(wanted):
            return False
    return True


def _is_on_by_default(served: Served, switch: Switch) -> bool:
    """The server may have another default than the template."""
    usual, on = (served.prompt(Chat([user(QUESTION)], variables=v)) for v in ({}, {switch.name: True}))
    return usual == on


def _is_apart(message: Mapping[str, Any] | Refusal) -> bool:
    if isinstance(message, Refusal):
        return False
    reasoning, answer = (message.get(key) or "" for key in ("reasoning_content", "content"))
    return reasoning.strip() == THOUGHT and ANSWER in answer and THOUGHT not in answer


CHECK = CheckDefinition(
    name=NAME,
    stage="chat",
    order=7,
    revision=1,
    run=lambda subject, work: compare_served(
        NAME, work, subject.results.of_this_run("chat_server"), check_thinking
    ),
    applies=lambda subject: (
        subject.source.tokenizer.templates
        and (subject.source.roles.behaviour.reasoning or subject.source.roles.behaviour.switch)
    ),
    needs=("llama-server",),
)

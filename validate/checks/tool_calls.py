"""Through /v1/chat/completions, a call comes back in `tool_calls`, and its result reaches the next prompt.

llama-server learns the format of calls from the template, and returns plain text where it cannot. A stub
model is made to write a call as the source's template would, so the check needs no weights.
"""

import json
from collections.abc import Mapping
from typing import Any

from ...formats.report import Check, Limit
from ...runtime.server import Refusal
from ...text.chat.conversations import THINKING_ON, TIDES, result, user
from ...text.chat.dialect import ANSWER, ARGUMENT, QUESTION
from ...text.chat.render import Chat, Renderer
from ...text.chat.roles import Behaviour
from ..chat.pair import ChatPair
from ..chat.replies import ARGUMENTS, TOOL_NAME, call_text, reply_ids
from ..chat.served import Served, compare_served
from ..definition import CheckDefinition
from ..limits.jobs import TOOLS_IN_SERVER, TOOLS_IN_TEMPLATE

NAME = "tool_calls"
ASKING = Chat([user(QUESTION)], [TIDES], variables=THINKING_ON)


def check_tool_calls(pair: ChatPair, served: Served, renderer: Renderer) -> Check:
    behaviour, fault = pair.roles.behaviour, ""
    text = call_text(renderer, behaviour)
    if text:
        fault = _fault(served, served.message(ASKING, reply_ids(pair.source, pair.roles, text)))
    omission = _template_omission(behaviour)
    if omission:
        # No file can mend the source's template. A recipe's `chat.template` can.
        return _limited(TOOLS_IN_TEMPLATE.in_ordinary_use(f"{omission} {fault}".strip(), material=False))
    if fault or not text:
        fault = fault or "The template rejects a call."
        return _limited(TOOLS_IN_SERVER.in_ordinary_use(fault, material=True))
    summary = "A call comes back in tool_calls with its arguments, and its result reaches the next prompt."
    return Check(name=NAME, status="passed", summary=summary)


def _template_omission(behaviour: Behaviour) -> str:
    if not behaviour.dialect.shows_calls:
        return "It does not write the model's earlier calls into the history."
    if "tool" in behaviour.dialect.skipped_roles:
        return "It leaves the results of calls out of the history."
    return ""


def _fault(served: Served, message: Mapping[str, Any] | Refusal) -> str:
    if isinstance(message, Refusal):
        return f"llama-server answers a call with an error: {message.last_line}"
    calls = message.get("tool_calls")
    if not calls:
        return "In llama-server, a call comes back as plain text."
    if [_as_pair(each["function"]) for each in calls] != [(TOOL_NAME, ARGUMENTS)]:
        return "In llama-server, a call comes back with another name or other arguments."
    answered = {**result(1, ANSWER), "tool_call_id": calls[0]["id"]}
    prompt = served.prompt(Chat([*ASKING.messages, message, answered], ASKING.tools, variables=THINKING_ON))
    if isinstance(prompt, Refusal):
        return f"llama-server refuses the result of its own call: {prompt.last_line}"
    if ARGUMENT not in prompt or ANSWER not in prompt:
        return "In llama-server, the call or its result is missing from the next prompt."
    return ""


def _as_pair(function: Mapping[str, str]) -> tuple[str, object]:
    try:
        return function["name"], json.loads(function["arguments"])
    except ValueError:
        return function["name"], None


def _limited(limit: Limit) -> Check:
    return Check(name=NAME, status="limited", summary="Tools are not offered.", limits=(limit,))


CHECK = CheckDefinition(
    name=NAME,
    stage="chat",
    order=6,
    revision=1,
    run=lambda subject, work: compare_served(
        NAME, work, subject.results.of_this_run("chat_server"), check_tool_calls
    ),
    applies=lambda subject: subject.source.roles.behaviour.dialect.shows_tools,
    needs=("llama-server",),
)

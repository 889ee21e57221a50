"""llama.cpp's own template engine writes the source's text.

llama-server does not run Python's Jinja, and it rewrites a request before the template sees it. A template
that is right under `chat` can therefore still fail for users. The test conversations go to a running server,
and a difference is a limit only if one of the server's known rewrites explains it exactly.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from ...formats.report import Check, Example
from ...runtime.install import server_version
from ...runtime.server import PROGRAM, Refusal, ServerFailed, find_server
from ...text.chat.conversations import CONVERSATIONS
from ...text.chat.render import Chat, Rejection, Renderer
from ..chat.pair import ChatPair, Finding, compare_pair, first_examples, status_of
from ..chat.served import DATES, serve, with_fixed_clock
from ..definition import CheckDefinition
from ..limits.definition import RuntimeLimit
from ..limits.server import SERVER_LAST_TURN, rewritings
from ..subject import SharedWork

NAME = "chat_server"

TEMPLATE_ERROR = re.compile(r"chat template parsing error|failed to initialize chat template")

Reply = str | Refusal


def check_chat_server(pair: ChatPair, chat_check: Check | None, work: SharedWork) -> Check:
    """`chat_check` is the verdict on the same file with transformers' kind of Jinja."""
    program = find_server()
    assert chat_check and program
    renderings = dict(zip(CONVERSATIONS, pair.roles.behaviour.renderings, strict=False))
    chats = {
        name: replace(chat, variables={**DATES, **chat.variables})
        for name, chat in CONVERSATIONS.items()
        if isinstance(renderings.get(name), str)
    }
    if not chats or "conversations" not in chat_check.figures:
        return Check(name=NAME, status="not_run", summary=f"No chat can be rendered. {chat_check.summary}")
    try:
        served = work.get(serve)
        replies = {name: served.prompt(chat) for name, chat in chats.items()}
    except ServerFailed as failure:
        check = _not_answered(failure)
    else:
        check = _compare(pair, chats, replies)
    return check.model_copy(
        update={
            "figures": {"server": server_version(program), **check.figures},
            "effect": "chat" if check.status == "failed" else None,
            "repairable": check.status == "failed" and chat_check.repairable,
        }
    )


def _not_answered(failure: ServerFailed) -> Check:
    """A server that is older than the pinned runtime may not know the vocabulary. That is no fault."""
    at_fault = failure.started or TEMPLATE_ERROR.search(failure.output)
    what = "cannot use the template" if at_fault else "does not load the file"
    summary = f"This {PROGRAM} {what}: {failure.cause}"
    return Check(name=NAME, status="failed" if at_fault else "not_run", summary=summary)


def _compare(pair: ChatPair, chats: Mapping[str, Chat], replies: Mapping[str, Reply]) -> Check:
    faults: list[Example] = []
    limits: list[Finding] = []
    limited = 0
    with Renderer(with_fixed_clock(pair.source.templates), pair.source.special_tokens) as renderer:
        for name, chat in chats.items():
            text = renderer.text(chat)
            reply = replies[name]
            if reply == pair.file.without_framing(text):
                continue
            expected, actual = pair.file.encode_chats([text, reply if isinstance(reply, str) else ""])
            if isinstance(reply, Refusal):
                faults.append(
                    pair.example(expected, actual, f'{PROGRAM} refuses "{name}": {reply.last_line}')
                )
            elif found := _explain(pair, renderer, chat, reply):
                limits += [(limit, pair.example(expected, actual)) for limit in found]
                limited += 1
            else:
                faults.append(pair.example(expected, actual, f'{PROGRAM} writes other text for "{name}".'))
    if faults:
        summary = f"{len(faults)} of {len(chats)} conversations differ. {faults[0].cause}"
    else:
        rest = f"; its known rewriting of requests explains the other {limited}" if limited else ""
        summary = f"{PROGRAM} writes the source's text for {len(chats) - limited} conversations{rest}."
    return Check(
        name=NAME,
        status=status_of(faults, limits),
        summary=summary,
        figures={"conversations": len(chats), "limited": limited, "failed": len(faults)},
        examples=first_examples(faults),
        limits=pair.limits(limits),
    )


def _explain(pair: ChatPair, renderer: Renderer, chat: Chat, reply: str) -> tuple[RuntimeLimit, ...]:
    """The fewest rewrites of the request under which the source's template does what the server did."""
    candidates = list(rewritings(chat))
    for (limits, _), text in zip(candidates, renderer.render([chat for _, chat in candidates]), strict=True):
        if isinstance(text, Rejection):
            continue
        text = pair.file.without_framing(text)
        if text == reply:
            return limits
        if not chat.add_generation_prompt and _closed_as_history(pair, text) == reply:
            return (*limits, SERVER_LAST_TURN)
    return ()


def _closed_as_history(pair: ChatPair, text: str) -> str:
    turn = pair.roles.behaviour.turn
    finished = turn.footer and text.endswith(turn.footer)
    return text.removesuffix(turn.footer) + turn.earlier_end if finished else text


CHECK = CheckDefinition(
    name=NAME,
    stage="chat",
    order=2,
    revision=2,
    run=lambda subject, work: compare_pair(
        NAME,
        work,
        partial(check_chat_server, chat_check=subject.results.of_this_run("chat"), work=work),
        source_has_it=subject.source.tokenizer.templates,
    ),
    applies=lambda subject: subject.results.of_this_run("chat"),
    needs=("llama-server",),
    needed_to_publish=True,
)

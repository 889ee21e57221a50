"""The check `chat_server`: llama.cpp's own template engine writes the source's text."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from ...formats.report import Check, Example
from ...runtime.server import PROGRAM, Refusal, ServerFailed, find_server, running_server, server_version
from ...text.chat.conversations import CONVERSATIONS
from ...text.chat.embedded import template_keys
from ...text.chat.render import Chat, Rejection, Renderer
from ...text.chat.sandbox import TODAY
from ..vocab.limits import RuntimeLimit
from .limits import SERVER_LAST_TURN
from .scene import ChatScene, Finding, first_examples, gather_limits, status_of
from .server_requests import request_body, rewritings
from .stub import write_stub

NAME = "chat_server"

# The server reads the clock for these variables and for `strftime_now`, so both sides get one fixed day.
DATES = {"date_string": f"{TODAY:%d %b %Y}", "datetime": f"{TODAY:%b %d %Y}"}
FIXED_CLOCK = f"{{% macro strftime_now(layout) %}}{TODAY:%Y-%m-%d}{{% endmacro %}}\n"
TEMPLATE_ERROR = re.compile(r"chat template parsing error|failed to initialize chat template")

Reply = str | Refusal


def check_chat_server(scene: ChatScene, chat_check: Check, scratch: Path) -> Check:
    """`chat_check` is the verdict on the same file with transformers' kind of Jinja."""
    if (program := find_server()) is None:
        reason = f"{PROGRAM} is not on PATH, so llama.cpp's own template engine was not tried."
        return Check(name=NAME, status="not_run", summary=reason, needs="llama-server")
    if "conversations" not in chat_check.figures:
        return Check(name=NAME, status="not_run", summary=f"No chat can be rendered. {chat_check.summary}")
    version, accepted = (
        server_version(program),
        zip(CONVERSATIONS.items(), scene.roles.behaviour.renderings, strict=True),
    )
    chats = {
        name: replace(c, variables={**DATES, **c.variables})
        for (name, c), text in accepted
        if isinstance(text, str)
    }
    try:
        replies = _ask(program, scene, chats, scratch)
    except ServerFailed as failure:
        check = _not_answered(failure)
    else:
        check = _compare(scene, chats, replies)
    return check.model_copy(
        update={
            "figures": {"server": version, **check.figures},
            "effect": "chat" if check.status == "failed" else None,
            "repairable": check.status == "failed" and chat_check.repairable,
        }
    )


def _with_fixed_clock(templates: Mapping[str, str]) -> dict[str, str]:
    return {name: FIXED_CLOCK * ("strftime_now" in text) + text for name, text in templates.items()}


def _ask(program: str, scene: ChatScene, chats: Mapping[str, Chat], scratch: Path) -> dict[str, Reply]:
    templates = template_keys(_with_fixed_clock(scene.file.tokenizer.templates))
    stub = write_stub(scratch / "stub.gguf", {**scene.file.header.metadata, **templates})
    try:
        with running_server(program, stub, "--threads", "1") as server:
            replies = {name: server.request("/apply-template", request_body(c)) for name, c in chats.items()}
    finally:
        stub.unlink()
    return {name: reply if isinstance(reply, Refusal) else reply["prompt"] for name, reply in replies.items()}


def _not_answered(failure: ServerFailed) -> Check:
    if failure.started or TEMPLATE_ERROR.search(failure.output):
        return Check(
            name=NAME, status="failed", summary=f"{PROGRAM} cannot use the template: {failure.cause}"
        )
    return Check(
        name=NAME, status="not_run", summary=f"This {PROGRAM} does not load the file: {failure.cause}"
    )


def _compare(scene: ChatScene, chats: Mapping[str, Chat], replies: Mapping[str, Reply]) -> Check:
    faults: list[Example] = []
    limits: list[Finding] = []
    limited = 0
    with Renderer(_with_fixed_clock(scene.source.templates), scene.source.special_tokens) as renderer:
        for name, chat in chats.items():
            text, reply = renderer.text(chat), replies[name]
            if reply == scene.file.without_framing(text):
                continue
            expected, actual = scene.file.encode_chats([text, reply if isinstance(reply, str) else ""])
            if found := _explain(scene, renderer, chat, reply):
                limits += [(limit, scene.example(expected, actual)) for limit in found]
                limited += 1
            else:
                what = (
                    f"refuses it: {reply.message[-200:].strip()}"
                    if isinstance(reply, Refusal)
                    else "writes other text."
                )
                faults.append(scene.example(expected, actual, f'For "{name}", {PROGRAM} {what}'))
    if faults:
        summary = (
            f"{len(faults)} of {len(chats)} conversations differ in llama.cpp's engine. {faults[0].cause}"
        )
    else:
        rest = f"; its known rewriting of requests explains the other {limited}" if limited else ""
        summary = f"{PROGRAM} writes the source's text for {len(chats) - limited} conversations{rest}."
    return Check(
        name=NAME,
        status=status_of(faults, limits),
        summary=summary,
        figures={"conversations": len(chats), "limited": limited, "failed": len(faults)},
        examples=first_examples(faults),
        limits=gather_limits(limits),
    )


def _explain(scene: ChatScene, renderer: Renderer, chat: Chat, reply: Reply) -> tuple[RuntimeLimit, ...]:
    """The fewest rewrites of the request under which the source's template does what the server did."""
    candidates = list(rewritings(chat))
    for (limits, _), text in zip(candidates, renderer.render([chat for _, chat in candidates]), strict=True):
        if isinstance(text, Rejection) or isinstance(reply, Refusal):
            continue
        text = scene.file.without_framing(text)
        if text == reply:
            return limits
        if not chat.add_generation_prompt and _closed_as_history(scene, text) == reply:
            return (*limits, SERVER_LAST_TURN)
    return ()


def _closed_as_history(scene: ChatScene, text: str) -> str:
    turn = scene.roles.behaviour.turn
    return (
        text.removesuffix(turn.footer) + turn.earlier_end
        if turn.footer and text.endswith(turn.footer)
        else text
    )

"""A chat as a request to llama-server, and the ways in which the server is known to rewrite one."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import combinations
from typing import Any

from ...text.chat.dialect import joined, with_text_arguments
from ...text.chat.render import Chat, Message
from ..vocab.limits import RuntimeLimit
from .limits import SERVER_CONTENT, SERVER_THINKING, SERVER_TOOLS


def request_body(chat: Chat) -> dict[str, Any]:
    return {
        "messages": chat.messages,
        "add_generation_prompt": chat.add_generation_prompt,
        "chat_template_kwargs": chat.variables,
        **({"tools": chat.tools} if chat.tools else {}),
    }


def rewritings(chat: Chat) -> Iterator[tuple[tuple[RuntimeLimit, ...], Chat]]:
    """The chat under each combination of rewrites, fewest first. Which apply depends on the template."""
    changing = [(limit, rewrite) for limit, rewrite in REWRITES if repr(rewrite(chat)) != repr(chat)]
    for size in range(1, len(changing) + 1):
        for chosen in combinations(changing, size):
            rewritten = chat
            for _, rewrite in chosen:
                rewritten = rewrite(rewritten)
            yield tuple(dict.fromkeys(limit for limit, _ in chosen)), rewritten


def _each_message(change: Callable[[Message], Mapping[str, Any]]) -> Callable[[Chat], Chat]:
    return lambda chat: replace(chat, messages=[{**message, **change(message)} for message in chat.messages])


def _each_call(change: Callable[[Mapping[str, Any]], Mapping[str, Any]]) -> Callable[[Chat], Chat]:
    return _each_message(
        lambda m: {"tool_calls": [*map(change, m["tool_calls"])]} if "tool_calls" in m else {}
    )


def _plain_tools(chat: Chat) -> Chat:
    def plain(function: Mapping[str, Any]) -> dict[str, Any]:
        text = json.dumps(function["parameters"])
        parameters = json.loads(text, parse_float=lambda s: int(f) if (f := float(s)).is_integer() else f)
        return {
            "name": function["name"],
            "description": function.get("description", ""),
            "parameters": parameters,
        }

    return replace(
        chat,
        tools=chat.tools and [{"type": "function", "function": plain(t["function"])} for t in chat.tools],
    )


def _parsed_arguments(call: Mapping[str, Any]) -> Mapping[str, Any]:
    function = call["function"]
    if not isinstance(function["arguments"], str):
        return call
    return {**call, "function": {**function, "arguments": json.loads(function["arguments"])}}


def _compact_arguments(call: Mapping[str, Any]) -> Mapping[str, Any]:
    return with_text_arguments(_parsed_arguments(call), separators=(",", ":"))


def _thinking(enabled: bool) -> Callable[[Chat], Chat]:
    return lambda chat: replace(chat, variables={"enable_thinking": enabled, **chat.variables})


REWRITES: tuple[tuple[RuntimeLimit, Callable[[Chat], Chat]], ...] = (
    (SERVER_TOOLS, _plain_tools),
    (SERVER_TOOLS, _each_call(_parsed_arguments)),
    (SERVER_TOOLS, _each_call(_compact_arguments)),
    (SERVER_TOOLS, _each_call(lambda call: {key: call[key] for key in ("type", "function", "id")})),
    (
        SERVER_CONTENT,
        _each_message(lambda m: {"content": joined(m["content"])} if type(m["content"]) is list else {}),
    ),
    (SERVER_CONTENT, _each_message(lambda m: {"content": m["content"] or ""})),
    (SERVER_THINKING, _thinking(True)),
    (SERVER_THINKING, _thinking(False)),
)

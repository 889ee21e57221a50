"""The ways in which llama-server is known to rewrite a request before its template sees it."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import combinations
from typing import Any

from ...text.chat.conversations import parts
from ...text.chat.dialect import joined, with_text_arguments
from ...text.chat.render import Chat
from ...text.chat.server_tools import known_keys, whole_numbers
from .definition import RuntimeLimit

Object = Mapping[str, Any]
ChatRewrite = Callable[[Chat], Chat]

SERVER_TOOLS = RuntimeLimit(
    "server_tools",
    "llama-server rewrites tools and calls: it moves and drops keys, writes 10.0 as 10 and parses arguments.",
)
SERVER_CONTENT = RuntimeLimit(
    "server_content", "llama-server joins text parts with line ends, and writes null content as empty text."
)
SERVER_REASONING = RuntimeLimit(
    "server_reasoning", "llama-server hands an answer's reasoning to this template in another form."
)
SERVER_DEFAULTS = RuntimeLimit(
    "server_defaults",
    "llama-server sets enable_thinking, may keep earlier reasoning, and leaves add_generation_prompt "
    "unset when it is false.",
)
SERVER_LAST_TURN = RuntimeLimit(
    "server_last_turn", "llama-server closes a finished chat's last answer as it closes the earlier ones."
)


def rewritings(chat: Chat) -> Iterator[tuple[tuple[RuntimeLimit, ...], Chat]]:
    """The chat under each combination of rewrites, from none up. Which apply depends on the template."""
    # `repr` tells the order of keys, and 10.0 from 10.
    changing = [(limit, rewrite) for limit, rewrite in REWRITES if repr(rewrite(chat)) != repr(chat)]
    for size in range(len(changing) + 1):
        for chosen in combinations(changing, size):
            rewritten = chat
            for _, rewrite in chosen:
                rewritten = rewrite(rewritten)
            yield tuple(dict.fromkeys(limit for limit, _ in chosen)), rewritten


def _each_message(change: Callable[[Object], Object]) -> ChatRewrite:
    return lambda chat: replace(chat, messages=[*map(change, chat.messages)])


def _each_call(change: Callable[[Object], Object]) -> ChatRewrite:
    return _each_message(
        lambda m: {**m, "tool_calls": [*map(change, m["tool_calls"])]} if "tool_calls" in m else m
    )


def _each_tool(change: Callable[[Object], Object]) -> ChatRewrite:
    return lambda chat: replace(chat, tools=chat.tools and [*map(change, chat.tools)])


def _id_last(call: Object) -> Object:
    return {key: call[key] for key in ("type", "function", "id")}


def _parsed_arguments(call: Object) -> Object:
    function = call["function"]
    if not isinstance(function["arguments"], str):
        return call
    return {**call, "function": {**function, "arguments": json.loads(function["arguments"])}}


def _compact_arguments(call: Object) -> Object:
    return with_text_arguments(_parsed_arguments(call), separators=(",", ":"))


def _text_content(message: Object) -> Object:
    content = message["content"] or ""
    return {**message, "content": content if isinstance(content, str) else joined(content)}


def _reasoning_as_part(message: Object) -> Object:
    if "reasoning_content" not in message:
        return message
    thought = {"type": "thinking", "thinking": message["reasoning_content"]}
    return {**message, "content": [thought, *(parts(message["content"]) if message["content"] else ())]}


def _reasoning_under_one_name(chat: Chat) -> Chat:
    return replace(chat, verbatim=any("reasoning_content" in message for message in chat.messages))


def _thinking(enabled: bool) -> ChatRewrite:
    return lambda chat: replace(chat, variables={"enable_thinking": enabled, **chat.variables})


def _reasoning_preserved(chat: Chat) -> Chat:
    """The default of --reasoning-preserve, under each name that templates have for it."""
    dropping = dict.fromkeys(("clear_thinking", "truncate_history_thinking", "drop_thinking"), False)
    return replace(chat, variables={"preserve_thinking": True, **dropping, **chat.variables})


def _generation_prompt_left_to_template(chat: Chat) -> Chat:
    return replace(chat, add_generation_prompt=chat.add_generation_prompt or None)


REWRITES: tuple[tuple[RuntimeLimit, ChatRewrite], ...] = (
    (SERVER_TOOLS, _each_tool(known_keys)),
    (SERVER_TOOLS, _each_tool(whole_numbers)),
    (SERVER_TOOLS, _each_call(_id_last)),
    (SERVER_TOOLS, _each_call(_parsed_arguments)),
    (SERVER_TOOLS, _each_call(_compact_arguments)),
    (SERVER_CONTENT, _each_message(_text_content)),
    (SERVER_REASONING, _each_message(_reasoning_as_part)),
    (SERVER_REASONING, _reasoning_under_one_name),
    (SERVER_DEFAULTS, _thinking(True)),
    (SERVER_DEFAULTS, _thinking(False)),
    (SERVER_DEFAULTS, _reasoning_preserved),
    (SERVER_DEFAULTS, _generation_prompt_left_to_template),
)

"""A tool's definition as llama-server hands it to a template."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from .render import Chat

Tool = Mapping[str, Any]
DEFAULTS = {"name": "", "description": "", "parameters": {}}


def known_keys(tool: Tool) -> Tool:
    function = tool["function"]
    return {
        "type": "function",
        "function": {key: function.get(key, empty) for key, empty in DEFAULTS.items()},
    }


def whole_numbers(tool: Tool) -> Any:
    return json.loads(json.dumps(tool), parse_float=lambda text: json.loads(text.removesuffix(".0")))


def with_server_tools(chat: Chat) -> Chat | None:
    """None if the server would change nothing, or would not take these tools."""
    if not chat.tools or not all(isinstance(tool.get("function"), dict) for tool in chat.tools):
        return None
    tools = [whole_numbers(known_keys(tool)) for tool in chat.tools]
    if repr(tools) == repr(list(chat.tools)):
        return None
    return replace(chat, tools=tools)

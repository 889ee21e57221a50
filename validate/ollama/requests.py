"""The test conversations as requests to Ollama, and as Ollama then hands them to a template."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ...text.chat.conversations import CONVERSATIONS
from ...text.chat.render import REASONING_KEYS, Chat, Message, reasoning_of
from ...text.chat.roles import Behaviour

# Ollama's API cannot carry these, or does not tell them from others.
NOT_IN_OLLAMA = (
    "empty system prompt",
    "reasoning effort",
    "earlier reasoning in the content",
    "tool call with arguments as text",
)
# The keys that Ollama keeps of a tool's parameters, and of each property, in its order.
PARAMETER_KEYS, PROPERTY_KEYS = ("type", "required", "properties"), ("type", "items", "description", "enum")


@dataclass(frozen=True)
class Request:
    """`body` is for /api/chat. The source's template, given `chat`, writes the right prompt for it."""

    name: str
    body: Mapping[str, Any]
    chat: Chat
    thinks: bool


@dataclass(frozen=True)
class Offer:
    """What a Go template handles beyond plain chats. `earlier_thoughts` are those that clients send back."""

    tools: bool = False
    thinking: bool = False
    earlier_thoughts: bool = False


def requests(behaviour: Behaviour, offer: Offer) -> list[Request]:
    found = []
    for name, chat in CONVERSATIONS.items():
        in_parts = any(isinstance(message.get("content"), list) for message in chat.messages)
        if name in NOT_IN_OLLAMA or in_parts or not chat.add_generation_prompt:
            continue
        if (offer.tools or not chat.tools) and (offer.thinking or not chat.variables):
            found.append(_request(name, chat, behaviour, offer))
    return found


def _request(name: str, chat: Chat, behaviour: Behaviour, offer: Offer) -> Request:
    """Ollama has a model think if it can, unless the request says no."""
    think = chat.variables.get("enable_thinking") if offer.thinking else None
    thinks = offer.thinking and think is not False
    messages = [{**message, "thinking": reasoning_of(message)} for message in chat.messages]
    handed = replace(
        chat,
        messages=[_handed_message(message, offer) for message in chat.messages],
        tools=chat.tools and [*map(_handed_tool, chat.tools)],
        variables={behaviour.switch.name: thinks} if behaviour.switch and offer.thinking else {},
    )
    body = {"messages": messages, "tools": chat.tools, "think": think}
    return Request(name, body, handed, thinks)


def _handed_message(message: Message, offer: Offer) -> Message:
    if not offer.earlier_thoughts:
        message = {key: value for key, value in message.items() if key not in REASONING_KEYS}
    if "tool_calls" not in message:
        return message
    calls = []
    for call in message["tool_calls"]:
        arguments = dict(sorted(call["function"]["arguments"].items()))
        calls.append({**call, "function": {**call["function"], "arguments": arguments}})
    return {**message, "content": message["content"] or "", "tool_calls": calls}


def _handed_tool(tool: Mapping[str, Any]) -> Mapping[str, Any]:
    function = tool["function"]
    parameters = _only(function["parameters"], PARAMETER_KEYS)
    parameters["properties"] = {
        name: _only(settings, PROPERTY_KEYS) for name, settings in sorted(parameters["properties"].items())
    }
    return {
        "type": "function",
        "function": _only(function, ("name", "description")) | {"parameters": parameters},
    }


def _only(settings: Mapping[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
    return {key: settings[key] for key in keys if key in settings}

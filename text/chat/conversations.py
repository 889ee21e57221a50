"""The conversations that a file's template must render as the source's does.

Their text avoids the runtime's limits on rare input, since any difference inside a chat blocks a file.
"""

from typing import Any

from .render import Chat, Message

# Templates switch thinking by one of these names.
THINKING_ON = {"enable_thinking": True, "thinking": True}
THINKING_OFF = {"enable_thinking": False, "thinking": False}


def system(content: Any) -> Message:
    return {"role": "system", "content": content}


def user(content: Any) -> Message:
    return {"role": "user", "content": content}


def assistant(content: Any, **more: Any) -> Message:
    return {"role": "assistant", "content": content, **more}


def parts(*texts: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text} for text in texts]


def call(number: int, arguments: Any) -> dict[str, Any]:
    # Some templates insist on ids of nine letters and digits.
    function = {"name": "tide_table", "arguments": arguments}
    return {"id": f"call{number:05}", "type": "function", "function": function}


def result(number: int, content: Any) -> Message:
    return {"role": "tool", "content": content, "name": "tide_table", "tool_call_id": f"call{number:05}"}


TIDES: dict[str, Any] = {
    "type": "function",
    "function": {
        "name": "tide_table",
        "description": "Times of high water at a port.",
        "parameters": {
            "type": "object",
            "properties": {
                "port": {"type": "string", "description": "The port's name, such as <Cádiz>."},
                "days": {"type": "integer", "description": "How many days to list."},
            },
            "required": ["port"],
        },
    },
}
# As clients really send tools, and not as llama-server writes them back.
UNTIDY_TOOL = {
    "type": "function",
    "function": {
        "description": "Set the depth alarm.",
        "name": "set_alarm",
        "strict": True,
        "parameters": {
            "type": "object",
            "properties": {"metres": {"type": "number", "description": "The depth.", "maximum": 10.0}},
            "required": ["metres"],
        },
    },
}

_RULES = system("You are a harbour pilot. Answer briefly.")
_ASK = user("When is high water in Brest?")
_REPLY = assistant("At 6:40, and again at 19:05.")
_AGAIN = user("And tomorrow?")
_THOUGHT = assistant("At 6:40.", reasoning_content="The table gives two tides.\nThe first will do.")
_CALL = call(1, {"port": "Brest", "days": 2})
_CALLING = assistant("", tool_calls=[_CALL])
_RESULT = result(1, '{"high": ["6:40", "19:05"]}')
_CODE = "Fix this:\n\n```python\ndef depth(x):\n\tif x < 0:\n        return {'m': -x}  # why?\n```\n"

CONVERSATIONS = {
    "one question": Chat([_ASK]),
    "no generation prompt": Chat([_ASK], add_generation_prompt=False),
    "system prompt": Chat([_RULES, _ASK]),
    "empty system prompt": Chat([system(""), _ASK]),
    "finished answer": Chat([_ASK, _REPLY], add_generation_prompt=False),
    "finished answer under a system prompt": Chat([_RULES, _ASK, _REPLY], add_generation_prompt=False),
    "two turns": Chat([_ASK, _REPLY, _AGAIN]),
    "four turns": Chat([_RULES, _ASK, _REPLY, _AGAIN, assistant("Later."), user("Why?"), _REPLY, _AGAIN]),
    "empty question": Chat([user("")]),
    "outer whitespace": Chat([user("  Two spaces, then a line.\n"), assistant("\n Noted. "), _AGAIN]),
    "code": Chat([user(_CODE)]),
    "other scripts": Chat([user("Marée à Brest ? 满潮是几点？ Когда прилив? 🌊")]),
    "markup as text": Chat([user('Print {{ x }}, {% y %}, <b>&amp;</b> and "C:\\new".')]),
    "digits": Chat([user("1234567 + 0.25"), assistant("1234567.25"), user("-1?")]),
    "thinking on": Chat([_ASK], variables=THINKING_ON),
    "thinking off": Chat([_ASK], variables=THINKING_OFF),
    "thinking off under a system prompt": Chat([_RULES, _ASK, _REPLY, _AGAIN], variables=THINKING_OFF),
    "reasoning effort": Chat([_ASK], variables={"reasoning_effort": "high"}),
    "earlier reasoning": Chat([_ASK, _THOUGHT, _AGAIN]),
    "earlier reasoning in the content": Chat([_ASK, assistant("<think>\nHm.\n</think>\n\nAt 6:40."), _AGAIN]),
    "finished reasoning": Chat([_ASK, _THOUGHT], add_generation_prompt=False, variables=THINKING_ON),
    "text parts": Chat([user(parts("When is high water?", "In Brest."))]),
    "text parts in every role": Chat(
        [system(parts("Be brief.")), user(parts("When?")), assistant(parts("At 6:40.")), user(parts("Sure?"))]
    ),
    "tools": Chat([_ASK], [TIDES]),
    "tools under a system prompt": Chat([_RULES, _ASK, _REPLY, _AGAIN], [TIDES]),
    "untidy tools": Chat([_ASK], [TIDES, UNTIDY_TOOL]),
    "tool call": Chat([_ASK, _CALLING], [TIDES], add_generation_prompt=False),
    "tool result": Chat([_ASK, _CALLING, _RESULT], [TIDES]),
    "tool call with null content": Chat([_ASK, assistant(None, tool_calls=[_CALL]), _RESULT], [TIDES]),
    "tool call with arguments as text": Chat(
        [_ASK, assistant("", tool_calls=[call(1, '{"port":"Brest"}')]), _RESULT], [TIDES]
    ),
    "tool call after reasoning": Chat(
        [_ASK, assistant("", reasoning_content="I need the table.", tool_calls=[_CALL]), _RESULT], [TIDES]
    ),
    "two tool calls": Chat(
        [_ASK, assistant("", tool_calls=[_CALL, call(2, {"port": "Cádiz"})]), _RESULT, result(2, "none")],
        [TIDES],
    ),
    "answer after a tool": Chat([_RULES, _ASK, _CALLING, _RESULT, _REPLY, _AGAIN], [TIDES]),
}

"""A row in any of its forms, checked and read as a prompt and a completion."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...core.errors import did_you_mean
from ...core.tokenizer import Ids
from ..chat.render import REASONING_KEYS, Chat, Message
from .lines import RowError, is_message, refuse_nesting

PROMPT_KEYS = ("token_ids", "messages", "prompt", "prefix", "suffix")
# ShareGPT's names for the roles.
SPEAKERS = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "observation": "tool",
}
TEXT_PARTS = ("text", "input_text", "output_text")
# Arguments of `apply_chat_template` itself, which a row's variables must not replace.
RESERVED = ("add_generation_prompt", "chat_template", "conversation", "messages", "tokenize", "tools")
EMPTY: tuple[Any, ...] = (None, "", [], {})


class Gap(NamedTuple):
    prefix: str
    suffix: str


@dataclass(frozen=True, slots=True)
class Request:
    """A `Message` as the completion is the assistant's."""

    prompt: Ids | Chat | str | Gap
    completion: Ids | Message | str
    warnings: list[str]


def read_request(row: Any, vocabulary_size: int) -> Request:
    if isinstance(row, list) and row and is_message(row[0]):
        row = {"conversations": row}
    if not isinstance(row, dict):
        raise RowError('the row is not a JSON object, such as {"prompt": "Hello"}')
    warnings: list[str] = []
    row = _from_training_row(row)
    return Request(
        _prompt(row, vocabulary_size, warnings), _completion(row, vocabulary_size, warnings), warnings
    )


def _from_training_row(row: dict[str, Any]) -> dict[str, Any]:
    """ShareGPT, Alpaca, TRL's forms and a text as prompt and completion. A last answer is the completion."""
    row, has_prompt = dict(row), any(row.get(key) not in EMPTY for key in PROMPT_KEYS)
    if isinstance(row.get("tools"), str):  # Datasets store them so, as their schemas differ by row.
        row["tools"] = _parsed(row["tools"] or "[]", "tools")
    turns = [] if has_prompt else _turns(row)
    if turns:
        if row.get("system"):
            turns.insert(0, {"role": "system", "content": row["system"]})
        row["messages"] = turns
    elif not has_prompt and row.get("text"):
        row["prompt"] = _text(row, "text")
    elif isinstance(row.get("prompt"), list) and not row.get("messages"):
        row["messages"] = _objects(row, "prompt")
        del row["prompt"]
    messages = row.get("messages")
    if not isinstance(messages, list) or row.get("token_ids"):
        return row
    if isinstance(row.get("completion"), list):
        row["messages"] = messages = [*messages, *_objects(row, "completion")]
        del row["completion"]
    is_answered = (
        len(messages) > 1 and isinstance(messages[-1], dict) and messages[-1].get("role") == "assistant"
    )
    if is_answered and row.get("completion") in EMPTY and row.get("completion_ids") in EMPTY:
        row["messages"], row["completion"] = messages[:-1], messages[-1]
    return row


def _turns(row: Mapping[str, Any]) -> list[dict[str, Any]]:
    for key in ("conversations", "conversation"):
        if row.get(key):
            return [_from_sharegpt(turn) for turn in _objects(row, key)]
    if row.get("instruction") and not row.get("text"):
        question = f"{_text(row, 'instruction')}\n{_text(row, 'input')}".rstrip("\n")
        return [{"role": "user", "content": question}, {"role": "assistant", "content": _text(row, "output")}]
    return []


def _parsed(text: str, what: str) -> Any:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        raise RowError(f"{what} is not valid JSON") from None
    refuse_nesting(value)
    return value


def _from_sharegpt(turn: dict[str, Any]) -> dict[str, Any]:
    if "from" not in turn:
        return turn
    speaker = _text(turn, "from")
    if speaker == "function_call":
        calls = _parsed(_text(turn, "value"), "a function_call's value")
        return {
            "role": "assistant",
            "content": "",
            "tool_calls": calls if isinstance(calls, list) else [calls],
        }
    return {"role": SPEAKERS.get(speaker, speaker), "content": turn.get("value")}


def _first(row: Mapping[str, Any], keys: tuple[str, ...], warnings: list[str]) -> str | None:
    given = [key for key in keys if row.get(key) not in EMPTY]
    if len(given) > 1 and given != ["prefix", "suffix"]:
        warnings.append(f"{given[0]} was counted, and not {' or '.join(given[1:])}")
    return given[0] if given else None


def _prompt(row: Mapping[str, Any], vocabulary_size: int, warnings: list[str]) -> Ids | Chat | str | Gap:
    match _first(row, PROMPT_KEYS, warnings):
        case "token_ids":
            return _ids(row, "token_ids", vocabulary_size)
        case "messages":
            return _chat(row, warnings)
        case "prompt":
            return _text(row, "prompt")
        case "prefix" | "suffix":
            return Gap(_text(row, "prefix"), _text(row, "suffix"))
    hints = (did_you_mean(key, PROMPT_KEYS) for key in list(row)[:20] if key not in PROMPT_KEYS)
    hint = next(filter(None, hints), "")
    missing = "token_ids, messages, conversations, prompt, text and prefix are all missing or empty"
    raise RowError(f"no prompt: {missing}. {hint}".rstrip(". "))


def _completion(row: Mapping[str, Any], vocabulary_size: int, warnings: list[str]) -> Ids | Message | str:
    key = _first(row, ("completion_ids", "completion"), warnings)
    if key != "completion":
        return _ids(row, key, vocabulary_size) if key else []
    completion = row[key]
    if isinstance(completion, str):
        return completion
    if not isinstance(completion, dict) or completion.get("role", "assistant") != "assistant":
        raise RowError("completion is neither text nor a message of the assistant")
    if not completion.keys() & {"content", "tool_calls", *REASONING_KEYS}:
        raise RowError("completion has no content, reasoning_content or tool_calls")
    return _message({**completion, "role": "assistant"}, "completion", warnings)


def _text(holder: Mapping[str, Any], key: str, where: str = "") -> str:
    value = holder.get(key)
    if value is not None and not isinstance(value, str):
        raise RowError(f"{where}{key} is not text")
    return value or ""


def _ids(row: Mapping[str, Any], key: str, vocabulary_size: int) -> Ids:
    ids = row[key]
    if not isinstance(ids, list) or any(type(token) is not int for token in ids):
        raise RowError(f"{key} is not a list of whole numbers")
    strays = [token for token in ids if not 0 <= token < vocabulary_size]
    if strays:
        raise RowError(f"{key} holds {strays[0]}, and the ids run from 0 to {vocabulary_size - 1}")
    return ids


def _objects(holder: Mapping[str, Any], key: str, where: str = "") -> list[dict[str, Any]]:
    items = holder.get(key) or []
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise RowError(f"{where}{key} is not a list of objects")
    return items


def _chat(row: Mapping[str, Any], warnings: list[str]) -> Chat:
    messages = [_message(m, f"messages[{n}]", warnings) for n, m in enumerate(_objects(row, "messages"))]
    variables = row.get("chat_template_kwargs") or {}
    if not isinstance(variables, dict):
        raise RowError("chat_template_kwargs is not an object")
    if variables and (ignored := [name for name in RESERVED if name in variables]):
        warnings.append(f"chat_template_kwargs cannot set {' or '.join(ignored)}")
        variables = {name: value for name, value in variables.items() if name not in ignored}
    return Chat(messages, _objects(row, "tools") or None, True, variables)


def _message(message: dict[str, Any], where: str, warnings: list[str]) -> Message:
    content = message.get("content")
    if not isinstance(message.get("role"), str):
        raise RowError(f"{where} has no role")
    if len(message) == 2 and isinstance(content, str):
        return message
    for key in REASONING_KEYS:
        _text(message, key, f"{where}.")
    if isinstance(content, list):
        message = {**message, "content": _text_parts(content, where, warnings) or ""}
    elif not isinstance(content, str | None) and not (
        message["role"] == "tool" and isinstance(content, dict)
    ):
        raise RowError(f"{where}.content is neither text nor a list of parts")
    calls = _objects(message, "tool_calls", f"{where}.")
    if calls:
        message = {**message, "tool_calls": [_call(call, f"{where}.tool_calls") for call in calls]}
    if content is None and not calls and not any(message.get(key) for key in REASONING_KEYS):
        warnings.append(f"{where} has no content")
    return message


def _text_parts(content: list[Any], where: str, warnings: list[str]) -> list[dict[str, str]]:
    parts = [{"text": part} if isinstance(part, str) else part for part in content]
    if not all(isinstance(part, dict) for part in parts):
        raise RowError(f"{where}.content is not a list of parts")
    kinds = [str(part.get("type", "text" if "text" in part else "untyped")) for part in parts]
    others = [kind for kind in dict.fromkeys(kinds) if kind not in TEXT_PARTS]
    if others:
        warnings.append(f"{where} has parts that were not counted: {', '.join(others)[:80]}")
    texts = [part for part, kind in zip(parts, kinds, strict=True) if kind in TEXT_PARTS]
    return [{"type": "text", "text": _text(part, "text", f"{where}.content: a part's ")} for part in texts]


def _call(call: dict[str, Any], where: str) -> dict[str, Any]:
    """A call with its arguments parsed, whether or not it came wrapped in `function`."""
    wrapped = call if "function" in call else {**{k: call[k] for k in ("id",) if k in call}, "function": call}
    function = wrapped["function"]
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise RowError(f"{where} has a call without a function's name")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            raise RowError(f"{where}: the arguments of {function['name'][:80]} are not valid JSON") from None
        refuse_nesting(arguments)
    return {"type": "function", **wrapped, "function": {**function, "arguments": arguments}}

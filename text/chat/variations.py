"""Random changes to a conversation, led by what a template asks of it. For use in the sandbox's process."""

import json
from collections.abc import Mapping, Sequence
from random import Random
from typing import Any

from .conversations import TIDES, UNTIDY_TOOL, call, parts
from .dialect import ROLES

Variables = dict[str, Any]

MAX_MESSAGES = 10
# Templates count turns, and cut long texts.
LONG_CHAT, LONG_TEXT = 40, "The tide turns twice a day. " * 100
SCHEMA = {"type": "string", "description": "A port."}
# A value of every shape that some template expects somewhere.
VALUES: tuple[Any, ...] = (
    True, True, False, None, 0, 3, 0.5, "", "Qzvalue", "Qzvalue", " Qz\nvalue\n", [], {},
    ["Brest"], ["Brest", "Cádiz"], ["string", "null"], {"port": "Brest", "days": [1, 2]},
    SCHEMA, [SCHEMA, {"type": "integer"}], {"port": SCHEMA}, {"type": "array", "items": SCHEMA},
    {"type": "object", "properties": {"port": SCHEMA}, "required": ["port"]},
    parts("Qzpart", "Qzother"), [call(1, {"port": "Brest"})], [TIDES, UNTIDY_TOOL], [TIDES["function"]],
    [{"title": "Tides", "text": "High water is at 6:40."}],
)  # fmt: skip
SCHEMA_TYPES = ("string", "integer", "number", "boolean", "array", "object", "null")


class Watched(dict[str, Any]):
    """Notes the keys that a template looks up in it, present or not."""

    def __init__(self, items: Mapping[str, Any], lookups: "dict[tuple[int, str], Watched]") -> None:
        super().__init__(items)
        self._lookups = lookups

    def __getitem__(self, key: Any) -> Any:
        self._note(key)
        return super().__getitem__(key)

    def __contains__(self, key: object) -> bool:
        self._note(key)
        return super().__contains__(key)

    def get(self, key: Any, default: Any = None) -> Any:
        self._note(key)
        return super().get(key, default)

    def _note(self, key: object) -> None:
        if isinstance(key, str):
            self._lookups[id(self), key] = self


class Conversation:
    """A template's variables, and after a rendering the places in them that it read."""

    def __init__(self, variables: Mapping[str, Any]) -> None:
        self.lookups: dict[tuple[int, str], Watched] = {}
        self.variables: Variables = {name: self._watched(value) for name, value in variables.items()}

    def _watched(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return Watched({key: self._watched(item) for key, item in value.items()}, self.lookups)
        if isinstance(value, list | tuple):
            return [self._watched(item) for item in value]
        return value

    def __str__(self) -> str:
        return json.dumps(self.variables, ensure_ascii=False)


class Variator:
    """`values` has the constants that each key or variable is compared with."""

    def __init__(
        self, variables: Sequence[str], words: Sequence[str], values: Mapping[str, Sequence[Any]], seed: int
    ) -> None:
        self.random = Random(seed)
        self.values = values
        self.variables = [name for name in variables if name != "messages"] or ["add_generation_prompt"]
        self.words = [*words, *SCHEMA_TYPES]
        self.roles = [*ROLES, *values.get("role", ()), "function", "ipython"]

    def vary(self, original: Conversation) -> Conversation:
        """One or two changes. The original is changed in place, copied, and put back."""
        changes = [self._change(original) for _ in range(self.random.choice((1, 1, 2)))]
        before = [(place, dict(place)) for place, _, _ in changes]
        for place, key, value in changes:
            if value is ...:
                place.pop(key, None)
            else:
                place[key] = value
        varied = Conversation(original.variables)
        for place, items in before:
            place.clear()
            place.update(items)
        return varied

    def _change(self, chat: Conversation) -> tuple[Variables, str, Any]:
        """Where, and the new value; `...` removes the key."""
        pick = self.random.random()
        messages = chat.variables["messages"]
        if pick < 0.25:
            return chat.variables, "messages", self._other_messages(messages)
        if pick < 0.35:
            return self.random.choice(messages), "content", self._text()
        if pick < 0.5 or not chat.lookups:
            name = self.random.choice(self.variables)
            return chat.variables, name, self._value(name)
        # By key first, or `role` and `content` would take nearly every turn.
        key = self.random.choice(list(dict.fromkeys(key for _, key in chat.lookups)))
        places = [place for (_, name), place in chat.lookups.items() if name == key]
        return self.random.choice(places), key, self._value(key)

    def _other_messages(self, messages: list[Variables]) -> list[Variables]:
        at = self.random.randrange(len(messages) + 1)
        pick = self.random.random()
        if pick < 0.02:
            return (messages[-2:] * LONG_CHAT)[:LONG_CHAT] + messages[-2:-1]
        if pick < 0.3 or len(messages) > MAX_MESSAGES:
            return (
                self.random.choice([messages[:at], messages[at:], messages[:at] + messages[at + 1 :]])
                or messages
            )
        new = {"role": self.random.choice(self.roles), "content": self._text()}
        return [*messages[:at], self.random.choice(messages) if pick < 0.5 else new, *messages[at:]]

    def _value(self, key: str) -> Any:
        pick = self.random.random()
        if key == "role":
            return self.random.choice(self.roles)
        if pick < 0.5 and self.values.get(key):
            return self.random.choice(self.values[key])
        if pick < 0.6:
            return self.random.choice([..., self.random.choice(self.words), self._text()])
        return self.random.choice(VALUES)

    def _text(self) -> str:
        """Templates look for markers at the start of a text, at its end, and in pairs."""
        first, second = (
            self.random.choice([*self.values.get("content", ()), self.random.choice(self.words)])
            for _ in "12"
        )
        forms = (
            "Qztext",
            f"{first}",
            f"{first}Qztext",
            f"Qztext{first}",
            f"{first}Qztext{second}",
            f"{first}Qzone{second}Qztwo",
        )
        if self.random.random() < 0.02:
            return LONG_TEXT
        return self.random.choice(forms)

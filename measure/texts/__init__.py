"""The texts that models are run on. All were written for this project."""

import json
from functools import cache
from pathlib import Path
from typing import Any


@cache
def builtin_text(name: str) -> str:
    return Path(__file__).with_name(name).read_text("utf-8")


def builtin_prose() -> str:
    return builtin_text("prose.txt")


def builtin_chats() -> Any:
    return json.loads(builtin_text("chat.json"))


def builtin_questions() -> Any:
    """Each has a `question` and `passages`, of which the first answers it."""
    return json.loads(builtin_text("questions.json"))

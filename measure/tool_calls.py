"""The tool calls that a file makes when it is asked, in a form in which two files' can be compared."""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from ..runtime.model import Model

MOST_CALLS = 32
SPARE_TOKENS = 64


@dataclass(frozen=True)
class CallPrompt:
    """A chat up to a call. `length` is that of the answer in the user's file."""

    ids: tuple[int, ...]
    tools: tuple[str, ...]
    length: int

    @property
    def budget(self) -> int:
        return 2 * self.length + SPARE_TOKENS


def make_calls(model: Model, prompts: Sequence[CallPrompt]) -> list[str | None]:
    """None where the model calls no tool."""
    return [call_in(model.generate(prompt.ids, prompt.budget).text, prompt.tools) for prompt in prompts]


def call_in(answer: str, tools: Collection[str]) -> str | None:
    """Equal for answers that call the same tools with the same arguments, whatever else they say."""
    answer = answer.rpartition("</think>")[2]
    names = "|".join(map(re.escape, sorted(tools, key=len, reverse=True)))
    # In prose, a name is not followed by arguments, by a closing quote, or by markup.
    called = list(re.finditer(rf"""(?<!\w)({names})(?=["'(>]|\s*[<\[{{])""", answer))
    if not called:
        return None
    values = list(_json_objects(answer))
    has_other_syntax = answer[called[0].end()] in "(>" or re.search(r"<[^<>]*(arg_key|parameter)", answer)
    if values and not has_other_syntax:
        return json.dumps([[found[1] for found in called], values], sort_keys=True)
    return " ".join(answer[called[0].start() :].split())


def _json_objects(text: str) -> Iterator[object]:
    end = 0
    for opening in re.finditer("{", text):
        if opening.start() >= end:
            with suppress(ValueError, RecursionError):
                value, end = json.JSONDecoder().raw_decode(text, opening.start())
                yield value

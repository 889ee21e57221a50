"""A file's template against the source's, on conversations that are generated from the two."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ...core.child import Child
from ...core.tokenizer import Tokenizer
from ...text.chat.conversations import CONVERSATIONS
from ...text.chat.embedded import stored_name
from ...text.chat.exploration import explore
from ...text.chat.render import chat_variables
from ...text.chat.sandbox import MAX_MEMORY_BYTES

MAX_SECONDS = 300


@dataclass(frozen=True)
class Exploration:
    """`untaken_lines` are those of the source's template, then the file's. `samples` are the source's texts.

    A `difference` has the `conversation` as JSON, and what the `source` and the `file` write, or None.
    """

    rendered: int
    branches: int
    untaken_lines: Sequence[Sequence[int]]
    samples: Sequence[str]
    difference: Mapping[str, str | None] | None

    @property
    def untaken(self) -> int:
        return sum(map(len, self.untaken_lines))


def explore_templates(source: Tokenizer, file: Tokenizer, name: str, seed: int) -> Exploration:
    starts = [chat_variables(chat) for chat in CONVERSATIONS.values()]
    ours = source.templates[name]
    theirs = file.templates[stored_name(name)]
    sides = (ours, dict(source.special_tokens)), (theirs, dict(file.special_tokens))
    added_bos = file.special_tokens.get("bos_token", "") if file.framing[0] else ""
    with Child("The chat template", untrusted=True, memory=MAX_MEMORY_BYTES) as child:
        return Exploration(**child.call_within(MAX_SECONDS, explore, *sides, starts, added_bos, seed))

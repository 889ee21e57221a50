"""What the checks of chats know of a file and its source, and how they show a difference."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ...core.tokenizer import Ids, Tokenizer
from ...formats.header import Header
from ...formats.report import Example, Limit, Status
from ...text.chat.markup import shared_length
from ...text.chat.roles import Roles
from ..vocab.judge import Judge
from ..vocab.limits import RuntimeLimit
from .file_tokenizer import LoadedFile

TOKENS_BEFORE, TOKENS_AFTER = 3, 8
EXAMPLES_SHOWN = 3

Finding = tuple[RuntimeLimit, Example]


@dataclass(frozen=True)
class ChatScene:
    source: Tokenizer
    roles: Roles
    judge: Judge
    file: LoadedFile

    def example(self, expected: Ids, actual: Ids, cause: str = "") -> Example:
        """The tokens around the first difference."""
        place = shared_length(expected, actual)
        window = slice(max(0, place - TOKENS_BEFORE), place + TOKENS_AFTER)
        expected, actual = expected[window], actual[window]
        return Example(
            text=b"".join(map(self.source.token_bytes, expected)).decode(errors="replace"),
            cause=cause,
            source_ids=tuple(expected),
            runtime_ids=tuple(actual),
            source_pieces=tuple(self.source.definition.tokens[token] for token in expected),
            runtime_pieces=tuple(self.file.definition.tokens[token] for token in actual),
        )


def is_embedder(header: Header) -> bool:
    """Embedding models that were tuned from a chat model still carry its template."""
    return any(key.endswith(".pooling_type") for key in header.metadata)


def gather_limits(findings: Sequence[Finding]) -> tuple[Limit, ...]:
    """Each limit once, with its count and its first example."""
    limits = []
    for limit in dict.fromkeys(limit for limit, _ in findings):
        examples = [example for found, example in findings if found == limit]
        limits.append(
            Limit(name=limit.name, description=limit.description, count=len(examples), example=examples[0])
        )
    return tuple(limits)


def first_examples(examples: Iterable[Example]) -> tuple[Example, ...]:
    different: dict[object, Example] = {}
    for example in examples:
        different.setdefault((example.text, example.runtime_ids), example)
    return tuple(different.values())[:EXAMPLES_SHOWN]


def status_of(faults: Sequence[object], limits: Sequence[object]) -> Status:
    return "failed" if faults else "limited" if limits else "passed"

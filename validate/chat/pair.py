"""What the checks of chats know of a file and its source, and how they show a difference."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from ...core.child import ChildFailed
from ...core.events import step
from ...core.tokenizer import Ids, Tokenizer
from ...formats.report import Check, Example, Limit, Status, not_run
from ...runtime.vocab import VocabRuntime
from ...text.chat.markup import shared_length
from ...text.chat.roles import Roles
from ..limits.definition import RuntimeLimit
from ..subject import SharedWork, Subject
from ..vocab.judge import Judge
from ..vocab.probing import VocabFile, vocab_file
from .file_tokenizer import LoadedFile

TOKENS_BEFORE, TOKENS_AFTER = 3, 8
EXAMPLES_SHOWN = 3

Finding = tuple[RuntimeLimit, Example]


@dataclass(frozen=True)
class ChatPair:
    source: Tokenizer
    roles: Roles
    seed: int
    judge: Judge
    file: LoadedFile
    vocab_file: VocabFile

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

    def limits(self, findings: Sequence[Finding]) -> tuple[Limit, ...]:
        """Each limit once, with its count and its first example."""
        limits = []
        for limit in dict.fromkeys(limit for limit, _ in findings):
            examples = [example for found, example in findings if found == limit]
            limits.append(limit.as_met(self.judge.pair, len(examples), examples[0]))
        return tuple(limits)


def load_pair(subject: Subject, work: SharedWork) -> ChatPair:
    runtime = work.enter_context(VocabRuntime())
    file = work.get(vocab_file)
    judge = Judge(runtime, file.path, file.header, file.source)
    loaded = LoadedFile(runtime, file.path, file.header, judge.pair.loaded)
    return ChatPair(
        subject.source.tokenizer, subject.source.roles, subject.source.probes.seed, judge, loaded, file
    )


def _announce(_: Subject, work: SharedWork) -> None:
    work.enter_context(step("Proving chats and stop tokens"))


def compare_pair(
    name: str, work: SharedWork, compare: Callable[[ChatPair], Check | None], *, source_has_it: object
) -> list[Check]:
    """Run one check of chats. For a file that does not load, it is listed only if it would have applied."""
    try:
        work.get(_announce)
        check = compare(work.get(load_pair))
    except ChildFailed as failure:  # `token_ids` fails for the same cause.
        if not source_has_it:
            return []
        return [not_run(name, f"The vocabulary does not work in libllama: {failure.cause}")]
    return [check] if check else []


def first_examples(examples: Iterable[Example]) -> tuple[Example, ...]:
    different: dict[object, Example] = {}
    for example in examples:
        different.setdefault((example.text, example.runtime_ids), example)
    return tuple(different.values())[:EXAMPLES_SHOWN]


def status_of(faults: Sequence[object], limits: Sequence[object]) -> Status:
    if faults:
        return "failed"
    return "limited" if limits else "passed"

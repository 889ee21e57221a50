"""A GGUF's vocabulary in libllama, which runs in a child process."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from ..core.child import ChildFailed
from ..core.tokenizer import Ids
from . import vocab_child
from .library import runtime_child

CASES_A_CALL = 4096
SECONDS_A_CALL = 300

# Each crash costs a new process and a new load.
MAX_CRASHES = 6

# The bits of llama_token_attr.
UNKNOWN, UNUSED, NORMAL, CONTROL, USER_DEFINED, BYTE, _, LSTRIP, RSTRIP = (1 << bit for bit in range(9))


class Case(NamedTuple):
    """A text, and how it is to be tokenized."""

    text: str
    add_special: bool = False
    parse_special: bool = True


@dataclass(frozen=True)
class LoadedVocab:
    """What libllama made of a file. It changes types and finds roles by the spelling of tokens.

    `attributes` leaves out the tokens that are just NORMAL. `special_ids` is keyed as in `TokenRoles`.
    """

    size: int
    attributes: Mapping[int, int]
    stop_ids: frozenset[int]
    special_ids: Mapping[str, int]


def _cause(failure: ChildFailed) -> str:
    """A failed assertion names the folder that llama.cpp was compiled in, which has no place in a report."""
    return re.sub(r"/\S*/(?=[\w-]+\.\w+:\d+)", "", failure.cause)


class KeepsCrashing(ChildFailed):
    """`case` is the first text that libllama crashed on."""

    def __init__(self, case: Case, failure: ChildFailed) -> None:
        super().__init__(_cause(failure), output=failure.output)
        self.case = case


class VocabRuntime:
    """Holds one vocabulary at a time. A file that does not load is `ChildFailed`, with llama.cpp's reason."""

    def __init__(self, threads: int = 1) -> None:
        self._child = runtime_child()
        self._threads = threads
        self._path = Path()
        self._crashed: list[Case] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._child.close()

    def load(self, path: Path) -> LoadedVocab:
        self._path, self._crashed = path, []
        try:
            reason = self._child.call_within(SECONDS_A_CALL, vocab_child.load, path)
            if reason:
                raise ChildFailed(f"llama.cpp refuses the file: {reason}.")
            return LoadedVocab(*self._child.call(vocab_child.describe, NORMAL))
        except ChildFailed as failure:
            raise ChildFailed(_cause(failure), output=failure.output) from None

    def tokenize(self, cases: Sequence[Case]) -> list[Ids | None]:
        """None for a text that crashes libllama."""
        rows: list[Ids | None] = []
        for start in range(0, len(cases), CASES_A_CALL):
            share = cases[start : start + CASES_A_CALL]
            try:
                rows += self._tokenize(share)
            except ChildFailed:
                self._child.call(vocab_child.load, self._path)
                rows += map(self._tokenize_alone, share)
        return rows

    def detokenize(self, batch: Sequence[Sequence[int]], *, special: bool = True) -> list[str]:
        """Without `special`, what a user sees: CONTROL tokens print nothing."""
        texts = self._child.call_within(SECONDS_A_CALL, vocab_child.detokenize, batch, special)
        return [data.decode(errors="replace") for data in texts]

    def _tokenize(self, cases: Sequence[Case]) -> list[Ids]:
        plain = [(case.text.encode(), case.add_special, case.parse_special) for case in cases]
        return self._child.call_within(SECONDS_A_CALL, vocab_child.tokenize, plain, self._threads)

    def _tokenize_alone(self, case: Case) -> Ids | None:
        try:
            return self._tokenize([case])[0]
        except ChildFailed as failure:
            self._crashed.append(case)
            if len(self._crashed) == MAX_CRASHES:
                raise KeepsCrashing(min(self._crashed, key=lambda case: len(case.text)), failure) from None
            self._child.call(vocab_child.load, self._path)
            return None

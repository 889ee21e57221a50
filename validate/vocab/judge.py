"""Comparing libllama with the source, text by text, and explaining each difference or leaving it a fault."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from ...convert.vocab.entries import visible_tokens
from ...convert.vocab.size import tokens_in_use
from ...core.tokenizer import Ids, Tokenizer
from ...formats.header import Header, Metadata
from ...formats.header_reader import read_header
from ...formats.vocab import PREFIX, TokenRoles
from ...recipes.tokenizer_table import TokenizerTable
from ...runtime.vocab import Case, VocabRuntime
from .limits import RuntimeLimit
from .readings import READINGS
from .rewrites import REWRITES
from .scene import Scene
from .truth import truth_of

# For each case that differs, the limits that explain it together. A fault has none.
Verdicts = Mapping[Case, tuple[RuntimeLimit, ...]]

# Taking one trigger out of a text can bring two characters together that make another.
PASSES = 2

# The one key under the tokenizer's prefix that belongs to the weights.
SEGMENT_TYPES = PREFIX + "token_type_count"


class Judge:
    """Loads the file at `path`, whose header is `header`. A file that does not load is `ChildFailed`."""

    def __init__(
        self,
        runtime: VocabRuntime,
        path: Path,
        header: Header,
        tokenizer: Tokenizer,
        table: TokenizerTable,
        roles: TokenRoles,
    ) -> None:
        self.runtime = runtime
        self.truth = truth_of(tokenizer)
        visible = visible_tokens(tokenizer.definition, table, roles)
        self.scene = Scene(self.truth, header, runtime.load(path), visible, tokens_in_use(tokenizer, roles))
        self._rewrites = [rewrite for make in REWRITES if (rewrite := make(self.scene))]
        self._readings = [reading for make in READINGS if (reading := make(self.scene))]
        self.answers: dict[Case, Ids | None] = {}

    def ids(self, cases: Sequence[Case]) -> list[Ids | None]:
        """The runtime's ids; None where it crashes."""
        fresh = [case for case in dict.fromkeys(cases) if case not in self.answers]
        self.answers.update(zip(fresh, self.runtime.tokenize(fresh), strict=True))
        return [self.answers[case] for case in cases]

    def take_over(self, earlier: "Judge") -> None:
        """Keep the answers that libllama gave for another file, if it cannot tell the two apart."""
        if earlier.scene.loaded == self.scene.loaded and _read_keys(earlier.scene.header) == _read_keys(
            self.scene.header
        ):
            self.answers |= earlier.answers

    def explain(self, cases: Sequence[Case]) -> Verdicts:
        """Run the catalogue's experiments on the cases that differ. Those that agree are left out."""
        verdicts: dict[Case, tuple[RuntimeLimit, ...]] = dict.fromkeys(self._differing(cases), ())
        verdicts |= self._read(list(verdicts))
        open_cases = {case: case for case, found in verdicts.items() if not found}
        for limit, rewrite in self._rewrites * PASSES:
            rewritten = {case: now._replace(text=rewrite(now)) for case, now in open_cases.items()}
            changed = {case: now for case, now in rewritten.items() if now != open_cases[case]}
            differing = dict.fromkeys(self._differing(list(changed.values())))
            read = self._read(list(differing))
            for case, now in changed.items():
                if now not in differing or now in read:
                    verdicts[case] = (limit, *read.get(now, ()))
            open_cases = {case: now for case, now in rewritten.items() if not verdicts[case]}
        return verdicts

    def _differing(self, cases: Sequence[Case]) -> list[Case]:
        rows = zip(cases, self.truth.ids(cases), self.ids(cases), strict=True)
        return [
            case
            for case, ids, actual in rows
            if ids != actual and not self.truth.parses_regardless(case, ids)
        ]

    def _read(self, cases: Sequence[Case]) -> dict[Case, tuple[RuntimeLimit, ...]]:
        actual = {case: ids for case, ids in zip(cases, self.ids(cases), strict=True) if ids is not None}
        found: dict[Case, tuple[RuntimeLimit, ...]] = {}
        for limit, experiment in self._readings:
            if left := [case for case in actual if case not in found]:
                results = experiment(left, [actual[case] for case in left])
                found |= {case: (limit,) for case, holds in zip(left, results, strict=True) if holds}
        return found


def _read_keys(header: Header) -> Metadata:
    return {
        key: value
        for key, value in header.metadata.items()
        if key.startswith(PREFIX) and key != SEGMENT_TYPES
    }


@contextmanager
def judging(
    path: Path, tokenizer: Tokenizer, table: TokenizerTable, roles: TokenRoles, threads: int = 1
) -> Iterator[Judge]:
    """A judge of anyone's file, with a runtime of its own."""
    with VocabRuntime(threads) as runtime:
        yield Judge(runtime, path, read_header(path), tokenizer, table, roles)

"""Trying encodings of a vocabulary in libllama, and keeping the best."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache

from ...convert.vocab.encoding import Encoding, first_encoding, other_flags
from ...convert.vocab.entries import Entries
from ...convert.vocab.metadata import vocab_metadata
from ...convert.vocab.pre_tokenizers import PRE_TOKENIZERS
from ...core.child import ChildFailed
from ...core.digests import digest_of
from ...core.files import scratch_folder
from ...core.tokenizer import Tokenizer
from ...formats.header import Header, Metadata, encode_header, string
from ...formats.vocab import TokenRoles
from ...recipes.tokenizer_table import TokenizerTable
from ...runtime.vocab import VocabRuntime
from ...text.added import any_of
from .judge import Judge
from .outcome import Outcome, measure
from .probes import ProbeOptions, probe_texts
from .ranking import nearest, structural_matches
from .truth import truth_of

ARCHITECTURE = "general.architecture"


@dataclass(frozen=True)
class Hearing:
    """All that a verdict on a vocabulary depends on, apart from the file."""

    tokenizer: Tokenizer
    table: TokenizerTable
    roles: TokenRoles
    options: ProbeOptions


@dataclass(frozen=True)
class Trial:
    """Without an outcome, libllama did not load the file, or kept crashing."""

    encoding: Encoding
    outcome: Outcome | None = None
    judge: Judge | None = None

    @property
    def rank(self) -> tuple[int, ...]:
        return self.outcome.rank if self.outcome else (2,)

    @property
    def passed(self) -> bool:
        return self.outcome is not None and not self.outcome.faults

    @property
    def splits_well(self) -> bool:
        """Whatever faults it has lie in framing or beside added tokens, where no other `pre` would help."""
        if self.outcome is None or self.judge is None:
            return False
        added = any_of(token.text for token in self.judge.scene.definition.added)
        return all(
            found or case.add_special or added.search(case.text) for case, found in self.outcome.ids.items()
        )

    @property
    def exact(self) -> bool:
        """It passed without the excuse of an inexact regex."""
        return self.outcome is not None and self.passed and not self.outcome.inexact


@lru_cache(maxsize=1)
def finished_trials(_: Tokenizer) -> dict[str, Trial]:
    """The winners of the searches made for the tokenizer in use."""
    return {}


@contextmanager
def trying(hearing: Hearing) -> Iterator[Callable[[Metadata], Judge]]:
    """Yields a function that writes a file of these keys alone and loads it, in place of the last."""
    with VocabRuntime(hearing.options.threads) as runtime, scratch_folder() as folder:

        def load(metadata: Metadata) -> Judge:
            path, header = folder / "trial.gguf", Header(metadata)
            path.write_bytes(encode_header(header))
            return Judge(runtime, path, header, hearing.tokenizer, hearing.table, hearing.roles)

        yield load


def best_trial(hearing: Hearing, entries: Entries, architecture: str) -> Trial:
    """Remembered, so that the gate does not repeat the search that chose the file."""
    roles, options = hearing.roles, hearing.options
    key = digest_of(
        hearing.table.model_dump(), dict(roles.special_ids), sorted(roles.visible), sorted(roles.in_use),
        options.seed, options.corpus, options.chats, len(entries.tokens), architecture,
    )  # fmt: skip
    known = finished_trials(hearing.tokenizer)
    if key not in known:
        known[key] = _search(hearing, entries, architecture)
    return known[key]


def _search(hearing: Hearing, entries: Entries, architecture: str) -> Trial:
    tokenizer, table = hearing.tokenizer, hearing.table
    first = first_encoding(tokenizer, table)
    with trying(hearing) as load:

        def attempt(encoding: Encoding) -> Trial:
            metadata = vocab_metadata(tokenizer, entries, encoding, hearing.roles, "trial")
            try:
                judge = load({ARCHITECTURE: string(architecture), **metadata})
                return Trial(
                    encoding, measure(judge, replace(hearing.options, deep=False), brief=True), judge
                )
            except ChildFailed:
                return Trial(encoding)

        open_pre = tokenizer.definition.kind == "byte_bpe" and table.pre is None
        best = _best_pre(hearing, first, attempt) if open_pre else attempt(first)
        for change in other_flags(first, tokenizer.definition, table):
            trial = attempt(replace(best.encoding, **change))
            # A switch that makes no difference is not worth an altered name.
            if trial.rank < best.rank or (trial.rank == best.rank and "strip" in change):
                best = trial
    return best


def _best_pre(hearing: Hearing, first: Encoding, attempt: Callable[[Encoding], Trial]) -> Trial:
    truth = truth_of(hearing.tokenizer)
    untried = [pre for pre in PRE_TOKENIZERS if hearing.table.ignore_merges in (None, pre.ignore_merges)]
    trials = []
    for pre in structural_matches(truth, tuple(untried)):
        untried.remove(pre)
        trials.append(trial := attempt(replace(first, pre=pre.names[0])))
        if trial.exact:
            return trial
    if any(trial.splits_well and not trial.outcome.inexact for trial in trials if trial.outcome):
        return min(trials, key=lambda trial: trial.rank)
    for pre in nearest(truth, untried, probe_texts(truth, replace(hearing.options, deep=False))):
        trials.append(trial := attempt(replace(first, pre=pre.names[0])))
        # It is as near as it was reckoned to be, and so nearer than those after it.
        if trial.splits_well:
            break
    return min(trials, key=lambda trial: trial.rank)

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
from ...core.files import scratch_folder, write_file
from ...core.tokenizer import Tokenizer
from ...formats.header import Header, Metadata, encode_header, string
from ...runtime.choice import current_runtime
from ...runtime.install import Runtime
from ...runtime.vocab import VocabRuntime
from ...text.added import any_of
from .judge import Judge
from .outcome import Outcome, measure
from .pair import VocabSource
from .probes import probe_texts
from .ranking import nearest, structural_matches
from .reference_ids import reference_ids

ARCHITECTURE = "general.architecture"
LLAMA3_END = ("<|eot_id|>", 128009)


@dataclass(frozen=True)
class Candidate:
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
        added = any_of(token.text for token in self.judge.pair.definition.added)
        return all(
            found or case.add_special or added.search(case.text) for case, found in self.outcome.ids.items()
        )

    @property
    def exact(self) -> bool:
        """It passed without the excuse of an inexact regex."""
        return self.outcome is not None and self.passed and not self.outcome.inexact


def best_candidates(tokenizer: Tokenizer) -> dict[str, Candidate]:
    """The winners of the searches made for the tokenizer in use. No runtime answers for another."""
    return _searches(tokenizer).setdefault(current_runtime(), {})


@lru_cache(maxsize=1)
def _searches(_: Tokenizer) -> dict[Runtime, dict[str, Candidate]]:
    return {}


@contextmanager
def vocab_loader(source: VocabSource) -> Iterator[Callable[[Metadata], Judge]]:
    """Yields a function that writes a file of these keys alone and loads it, in place of the last."""
    with VocabRuntime(source.options.threads) as runtime, scratch_folder() as folder:

        def load(metadata: Metadata) -> Judge:
            path = folder / "candidate.gguf"
            header = Header(metadata)
            write_file(path, encode_header(header))
            return Judge(runtime, path, header, source)

        yield load


def best_candidate(source: VocabSource, entries: Entries, architecture: str) -> Candidate:
    """Remembered, so that the gate does not repeat the search that chose the file."""
    roles, options = source.roles, source.options
    key = digest_of(
        source.table.model_dump(), dict(roles.special_ids), sorted(roles.visible), sorted(roles.in_use),
        options.seed, options.corpus, options.chats, len(entries.tokens), architecture,
    )  # fmt: skip
    known = best_candidates(source.tokenizer)
    if key not in known:
        known[key] = _search(source, entries, architecture)
    return known[key]


def _search(source: VocabSource, entries: Entries, architecture: str) -> Candidate:
    tokenizer, table = source.tokenizer, source.table
    first = first_encoding(tokenizer, table, architecture)
    with vocab_loader(source) as load:

        def attempt(encoding: Encoding) -> Candidate:
            metadata = vocab_metadata(tokenizer, entries, encoding, source.roles, "candidate")
            try:
                judge = load({ARCHITECTURE: string(architecture), **metadata})
                return Candidate(
                    encoding, measure(judge, replace(source.options, deep=False), brief=True), judge
                )
            except ChildFailed:
                return Candidate(encoding)

        open_pre = tokenizer.definition.kind == "byte_bpe" and table.pre is None
        best = _best_pre(source, first, attempt) if open_pre else attempt(first)
        for change in other_flags(first, tokenizer.definition, table):
            candidate = attempt(replace(best.encoding, **change))
            # A switch that makes no difference is not worth an altered name.
            if candidate.rank < best.rank or (candidate.rank == best.rank and "strip" in change):
                best = candidate
    return best


def _best_pre(source: VocabSource, first: Encoding, attempt: Callable[[Encoding], Candidate]) -> Candidate:
    reference = reference_ids(source.tokenizer)
    untried = [pre for pre in PRE_TOKENIZERS if source.table.ignore_merges in (None, pre.ignore_merges)]
    if source.tokenizer.token_id(LLAMA3_END[0]) == LLAMA3_END[1]:  # Ollama would put llama-bpe in its place.
        untried = [pre for pre in untried if pre.names[0] != "default"]
    tried = []
    for pre in structural_matches(reference, tuple(untried)):
        untried.remove(pre)
        tried.append(candidate := attempt(replace(first, pre=pre.names[0])))
        if candidate.exact:
            return candidate
    if any(
        candidate.splits_well and not candidate.outcome.inexact for candidate in tried if candidate.outcome
    ):
        return min(tried, key=lambda candidate: candidate.rank)
    for pre in nearest(reference, untried, probe_texts(reference, replace(source.options, deep=False))):
        tried.append(candidate := attempt(replace(first, pre=pre.names[0])))
        # It is as near as it was reckoned to be, and so nearer than those after it.
        if candidate.splits_well:
            break
    return min(tried, key=lambda candidate: candidate.rank)

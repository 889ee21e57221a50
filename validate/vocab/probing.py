"""What the checks of a vocabulary share: the file's entries, one run of the probes, and their tally."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from ...convert.vocab.encoding import FILE_OVERRIDES, lacks_bytes
from ...convert.vocab.entries import Entries, vocab_entries
from ...core.child import ChildFailed
from ...core.events import step
from ...core.files import write_file
from ...core.tokenizer import Tokenizer
from ...formats import vocab as keys
from ...formats.header import Header, encode_header
from ...formats.header_reader import read_header
from ...formats.report import Status
from ...runtime.vocab import KeepsCrashing, VocabRuntime
from ..subject import SharedWork, Subject
from .entries import array, made_for_another
from .judge import Judge, Verdicts
from .outcome import Outcome, measure, without_avoidable
from .pair import VocabSource
from .search import ARCHITECTURE, Candidate, best_candidate, best_candidates


@dataclass(frozen=True)
class VocabFile:
    path: Path
    header: Header
    source: VocabSource

    @cached_property
    def entries(self) -> Entries:
        """What ggufpress would write for a file of as many tokens."""
        size = len(array(self.header, keys.TOKENS))
        return vocab_entries(self.source.tokenizer, self.source.table, self.source.roles, size)

    @cached_property
    def alternative(self) -> Candidate | None:
        """The best header for these tensors that ggufpress would write, if no recipe forced its hand."""
        source = self.source
        if made_for_another(self.header, source, self.entries):
            return None
        # For SentencePiece, a recipe's `pre` opens an encoding that is otherwise never chosen.
        kept = ["pre"] if source.tokenizer.definition.kind == "spm_bpe" else []
        table = source.table.model_copy(update={name: None for name in FILE_OVERRIDES if name not in kept})
        architecture = str(self.header.get(ARCHITECTURE, "llama"))
        return best_candidate(replace(source, table=table), self.entries, architecture)

    def is_repairable(self) -> bool:
        return self.alternative is not None and self.alternative.passed


def vocab_file(subject: Subject, work: SharedWork) -> VocabFile:
    path = subject.built.path
    if path is None:
        path = subject.resources.scratch / "vocabulary.gguf"
        # With the keys of a split, libllama would look for the other shards.
        alone = {key: value for key, value in subject.built.metadata.items() if not key.startswith("split.")}
        write_file(path, encode_header(Header(alone)))
        work.callback(path.unlink)
    return VocabFile(path, read_header(path), subject.source.vocab_source)


def run_probes(subject: Subject, work: SharedWork) -> tuple[Judge, Outcome]:
    """A file that does not load, or keeps crashing, is `ChildFailed`."""
    work.enter_context(step("Proving the vocabulary in llama.cpp"))
    runtime = work.enter_context(VocabRuntime(subject.resources.threads))
    file = work.get(vocab_file)
    judge = Judge(runtime, file.path, file.header, file.source)
    for candidate in best_candidates(subject.source.tokenizer).values():
        if candidate.judge:
            judge.reuse_answers(candidate.judge)
    outcome = measure(judge, subject.source.probes)
    if (outcome.ids or outcome.decoding) and file.alternative:
        outcome = without_avoidable(outcome, file.alternative.outcome)
    return judge, outcome


def why_not_probed(failure: ChildFailed, tokenizer: Tokenizer) -> str:
    if not isinstance(failure, KeepsCrashing):
        return f"The vocabulary does not load. {failure.cause}"
    summary = "llama.cpp keeps crashing on this vocabulary."
    if lacks_bytes(tokenizer.definition):
        summary += " It has no byte tokens, and llama.cpp cannot do SentencePiece BPE without them."
    return summary


def probe_status(verdicts: Verdicts) -> Status:
    if not verdicts:
        return "passed"
    return "limited" if all(verdicts.values()) else "failed"


def probe_counts(outcome: Outcome, verdicts: Verdicts) -> dict[str, int]:
    probes = {case.text for case in outcome.cases}
    differing = {case.text for case in verdicts}
    failed = {case.text for case, limits in verdicts.items() if not limits}
    return {"probes": len(probes), "limited": len(differing - failed), "failed": len(failed)}


def probe_summary(counts: dict[str, int], right: str, wrong: str) -> str:
    if counts["failed"]:
        return f"{counts['failed']:,} of {counts['probes']:,} probes {wrong}."
    if counts["limited"]:
        rest = f"limits of llama.cpp explain the other {counts['limited']:,}"
        return f"{counts['probes'] - counts['limited']:,} probes {right}; {rest}."
    return f"All {counts['probes']:,} probes {right}."

"""The file's tokens, types, merges and scores are the source's, entry by entry.

Probes reach only part of a vocabulary, and the experiment that excuses a limit may take out the only
characters that would show a fault. Comparing the tables leaves no entry unseen.
"""

from ...formats import vocab as keys
from ...formats.report import EFFECTS, Check, Example
from ..definition import CheckDefinition
from ..vocab.entries import array, mismatches
from ..vocab.probing import VocabFile, vocab_file

NAME = "vocab_entries"


def compare_entries(file: VocabFile) -> list[Check]:
    found = list(mismatches(file.header, file.source, file.entries))
    found.sort(key=lambda mismatch: EFFECTS.index(mismatch.effect))
    tokens = len(file.entries.tokens)
    merges = len(array(file.header, keys.MERGES))
    wrong = sum(mismatch.count for mismatch in found)
    figures = {"tokens": tokens, "merges": merges, "failed": wrong}
    if not found:
        also = f" and {merges:,} merges" if merges else ""
        summary = f"All {tokens:,} tokens with their types{also} are the source's."
        return [Check(name=NAME, status="passed", summary=summary, figures=figures)]
    check = Check(
        name=NAME,
        status="failed",
        summary=f"Entries that differ from the source: {wrong:,}. {found[0].cause}",
        figures=figures,
        examples=tuple(Example(text=mismatch.text, cause=mismatch.cause) for mismatch in found),
        effect=found[0].effect,
        repairable=file.alternative is not None,
    )
    return [check]


CHECK = CheckDefinition(
    name=NAME,
    stage="vocabulary",
    order=3,
    revision=3,
    needs_checkpoint=True,
    run=lambda _, work: compare_entries(work.get(vocab_file)),
)

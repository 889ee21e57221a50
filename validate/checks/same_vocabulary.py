"""A vocabulary is probed once. This check ties each written file to the one that was probed."""

from collections.abc import Iterator

from ...formats.report import Check
from ...formats.vocab import vocabulary_keys
from ..definition import CheckDefinition
from ..subject import Subject

NAME = "same_vocabulary"


def same_vocabulary(subject: Subject) -> Iterator[Check]:
    probed = vocabulary_keys(subject.metadata)
    for names, headers in subject.headers.items():
        written = vocabulary_keys(headers[0].metadata)
        if wrong := sorted(key for key in {*written, *probed} if written.get(key) != probed.get(key)):
            summary = f"These keys differ from the vocabulary that was probed: {', '.join(wrong)}."
            yield Check(name=NAME, status="failed", summary=summary, files=names, effect="text")
        else:
            summary = f"All {len(probed)} tokenizer keys equal those that were probed."
            yield Check(name=NAME, status="passed", summary=summary, files=names)


CHECK = CheckDefinition(
    name=NAME,
    stage="header",
    order=1,
    revision=1,
    in_each_runtime=False,
    run=same_vocabulary,
    applies=lambda subject: subject.planned,
)

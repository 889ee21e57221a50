"""Each written file has the very tokenizer keys that were probed.

Probing takes seconds, so it is done once for a build, on a file that holds the keys alone. This check is what
makes that verdict hold for every quant.
"""

from collections.abc import Iterator

from ...formats.report import Check
from ...formats.vocab import vocabulary_keys
from ..definition import CheckDefinition
from ..subject import Built

NAME = "same_vocabulary"


def same_vocabulary(built: Built) -> Iterator[Check]:
    probed = vocabulary_keys(built.metadata)
    for names, headers in built.headers.items():
        written = vocabulary_keys(headers[0].metadata)
        wrong = sorted(key for key in {*written, *probed} if written.get(key) != probed.get(key))
        if wrong:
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
    run=lambda subject, _: same_vocabulary(subject.built),
    applies=lambda subject: subject.built.planned,
)

"""Limits in how text is normalized and split before its bytes are merged."""

from collections.abc import Sequence
from functools import cache

import tokenizers

from ...convert.vocab.pre_tokenizers import BY_NAME
from ...core.tokenizer import Ids
from ...formats import vocab as keys
from ...runtime.vocab import Case
from ...text.engines.fast import Step
from ...text.spelling import BYTE_LETTERS
from ..vocab.new_unicode import NEW_CHARACTERS
from ..vocab.pair import VocabPair
from ..vocab.rebuilt import steps_of, with_ascii_case
from ..vocab.reference_ids import Encoder
from .definition import Reading, Rewrite, shown_by_reading, shown_by_rewrite, without_characters


@shown_by_rewrite(
    "nfc", "The source composes letters and accents (NFC) before it splits text; llama.cpp does not.", order=8
)
def nfc(pair: VocabPair) -> Rewrite | None:
    if not pair.definition.normalizer("NFC") or pair.definition.kind == "unigram":
        return None
    compose = tokenizers.normalizers.NFC().normalize_str
    return lambda case: compose(case.text)


@shown_by_rewrite(
    "new_unicode",
    "llama.cpp knows Unicode 15.1, so it splits text differently around newer characters.",
    order=9,
)
def new_unicode(pair: VocabPair) -> Rewrite | None:
    if pair.definition.kind not in ("byte_bpe", "wordpiece"):
        return None
    return lambda case: NEW_CHARACTERS.sub("", case.text)


@shown_by_reading(
    "ascii_case", "llama.cpp tells upper from lower case only in ASCII when it splits words.", order=1
)
def ascii_case(pair: VocabPair) -> Reading | None:
    definition = pair.definition
    if definition.kind != "byte_bpe" or with_ascii_case(definition.splitters) == list(definition.splitters):
        return None
    return _split_by(pair, definition.splitters, definition.ignore_merges)


@shown_by_reading(
    "inexact_regex",
    "llama.cpp lacks the source's way of splitting text, and uses the nearest that it has.",
    order=2,
    allowed_in_chats=False,
)
def inexact_regex(pair: VocabPair) -> Reading | None:
    pre = BY_NAME.get(pair.header.get(keys.PRE, "default"))
    if pair.definition.kind != "byte_bpe" or pre is None:
        return None
    split = _split_by(pair, steps_of(pre), pre.ignore_merges)

    def experiment(cases: Sequence[Case], actual: Sequence[Ids]) -> list[bool]:
        # On the newest digits the steps of the tokenizers library disagree among themselves. Such a probe
        # comes back here once those characters are out.
        results = zip(cases, split(cases, actual), strict=True)
        return [holds and not NEW_CHARACTERS.search(case.text) for case, holds in results]

    return experiment


@shown_by_rewrite(
    "missing_bytes",
    "The vocabulary has no token for some bytes. Both sides lose them, in different ways.",
    order=10,
)
def missing_bytes(pair: VocabPair) -> Rewrite | None:
    definition = pair.definition
    added = {token.text for token in definition.added}
    missing = {
        byte for byte, letter in BYTE_LETTERS.items() if letter not in definition.ids or letter in added
    }
    if definition.kind != "byte_bpe" or not missing:
        return None
    return without_characters(lambda letter: not missing.isdisjoint(letter.encode()))


def _split_by(pair: VocabPair, steps: Sequence[Step], ignore_merges: bool) -> Reading:
    reference, definition = pair.reference, pair.definition

    @cache
    def encoders() -> tuple[Encoder, Encoder]:
        build = reference.rebuilt.encoder
        return build(definition.splitters, definition.ignore_merges), build(
            with_ascii_case(steps), ignore_merges
        )

    def experiment(cases: Sequence[Case], actual: Sequence[Ids]) -> list[bool]:
        # The control: a class may do more to a text than its parts show, and that is not this limit.
        control, changed = (reference.ids_by(encoder, cases) for encoder in encoders())
        rows = zip(control, reference.ids(cases), changed, actual, strict=True)
        return [unchanged == expected and ids == runtime for unchanged, expected, ids, runtime in rows]

    return experiment

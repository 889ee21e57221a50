"""Limits of builds that are older than a key which the file sets rightly. None applies to the pin."""

import regex

from ...formats.vocab import PREFIX
from ..vocab.pair import VocabPair
from .definition import Rewrite, RuntimeLimit, shown_by_rewrite, without_characters

CLEAN_SPACES, STRIP_ACCENTS = PREFIX + "clean_spaces", PREFIX + "normalizer.strip_accents"

cleaned_spaces = RuntimeLimit(
    "cleaned_spaces",
    "An older llama.cpp drops spaces beside punctuation in a decoded text, though not in a streamed one.",
)


def shows_cleaned_spaces(pair: VocabPair, decoded: str, wanted: str) -> bool:
    """Whether the source's text, under the rule that the file switches off in vain, is the runtime's."""
    if pair.header.get(CLEAN_SPACES) is not False or pair.reads(CLEAN_SPACES):
        return False
    cleaned = regex.sub(r" (?=[?!.,])", "", wanted).replace(" ' ", "'")
    return decoded == regex.sub(r" (?='(?:s|m|re|ve))", "", cleaned)


@shown_by_rewrite(
    "kept_accents",
    "An older llama.cpp does not strip an accent or a vowel sign that is a character of its own.",
    order=15,
)
def kept_accents(pair: VocabPair) -> Rewrite | None:
    if pair.definition.kind != "wordpiece" or not pair.header.get(STRIP_ACCENTS) or pair.reads(STRIP_ACCENTS):
        return None
    return without_characters(lambda letter: bool(regex.match(r"\p{Mn}", letter)))

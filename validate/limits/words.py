"""Limits on whole words: WordPiece's rules, very long ones, and the spaces between them."""

import re

import regex
import tokenizers

from ...text.engines.fast import normalizer_of
from ..vocab.pair import VocabPair
from .definition import Rewrite, RuntimeLimit, shown_by_rewrite, without_characters

SAFE_RUN = 5000


@shown_by_rewrite(
    "wordpiece_marks",
    "With accents stripped, llama.cpp also loses Indic vowel signs and most of each Hangul syllable.",
    order=13,
)
def wordpiece_marks(pair: VocabPair) -> Rewrite | None:
    normalize = normalizer_of(pair.definition)
    if pair.definition.kind != "wordpiece" or normalize("é") != "e":
        return None

    # llama.cpp keeps the first character of a decomposition, and that only if it is no mark.
    def loses_more(letter: str) -> bool:
        kept = normalize(letter).strip()
        return len(kept) > 1 or bool(regex.match(r"\p{M}", kept))

    return without_characters(loses_more)


@shown_by_rewrite(
    "wordpiece_characters",
    "The two sides disagree on which rare characters are spaces, controls or punctuation.",
    order=12,
)
def wordpiece_characters(pair: VocabPair) -> Rewrite | None:
    if pair.definition.kind != "wordpiece":
        return None
    clean = tokenizers.normalizers.BertNormalizer(handle_chinese_chars=False, lowercase=False).normalize_str
    split = tokenizers.pre_tokenizers.BertPreTokenizer().pre_tokenize_str

    # The tokenizers library classes characters by a version of Unicode that is years older than llama.cpp's.
    def classed_otherwise(letter: str) -> bool:
        if regex.match(r"\p{White_Space}", letter):
            return not clean(letter)
        dropped = bool(regex.match(r"[\p{Cc}\p{Cf}\p{Co}\ufffd]", letter))
        alone = bool(regex.match(r"[\p{P}$+<=>^`|~]", letter))
        return dropped != (not clean(letter)) or alone != (len(split(f"a{letter}a")) == 3)

    return without_characters(classed_otherwise)


@shown_by_rewrite(
    "long_words", "WordPiece gives the unknown token for a very long word; llama.cpp splits it.", order=14
)
def long_words(pair: VocabPair) -> Rewrite | None:
    longest = pair.definition.longest_word
    if not longest:
        return None
    pattern = regex.compile(rf"([^\s\p{{P}}]{{{longest}}})[^\s\p{{P}}]+")
    return lambda case: pattern.sub(r"\1", case.text)


@shown_by_rewrite(
    "long_runs",
    "On tens of thousands of characters without a break, llama.cpp crashes or splits differently.",
    order=1,
)
def long_runs(_: VocabPair) -> Rewrite | None:
    pattern = re.compile(rf"(?<!\S)(\S{{{SAFE_RUN}}})\S+|(?<!\s)(\s{{{SAFE_RUN}}})\s+")
    return lambda case: pattern.sub(r"\1\2", case.text)


decoded_spaces = RuntimeLimit(
    "decoded_spaces",
    "Decoding has to guess at spaces beside punctuation and special tokens, and llama.cpp guesses otherwise.",
)

"""The catalogue of what llama.cpp does differently from a source, and no file can mend.

A limit excuses a difference only through an experiment on that very probe: see `rewrites` and `readings`.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class RuntimeLimit:
    """A limit that is not `allowed_in_chats` fails the gate once a rendered chat runs into it."""

    name: str
    description: str
    allowed_in_chats: bool = True


NFC = RuntimeLimit(
    "nfc", "The source composes letters and accents (NFC) before it splits text; llama.cpp does not."
)
NEW_UNICODE = RuntimeLimit(
    "new_unicode", "llama.cpp knows Unicode 15.1, so it splits text differently around newer characters."
)
ASCII_CASE = RuntimeLimit(
    "ascii_case", "llama.cpp tells upper from lower case only in ASCII when it splits words."
)
INEXACT_REGEX = RuntimeLimit(
    "inexact_regex",
    "llama.cpp lacks the source's way of splitting text, and uses the nearest that it has.",
    False,
)
MISSING_BYTES = RuntimeLimit(
    "missing_bytes", "The vocabulary has no token for some bytes. Both sides lose them, in different ways."
)
SPECIAL_BY_SPELLING = RuntimeLimit(
    "special_by_spelling",
    "llama.cpp changes the type of some tokens, such as </s>, because of their spelling.",
)
VISIBLE_TOKENS = RuntimeLimit(
    "visible_tokens",
    "A special token that is to be printed is also matched when special tokens are not parsed.",
)
DROPPED_TOKENS = RuntimeLimit(
    "dropped_tokens", "Tokens that have no embedding row were dropped, and are plain text."
)
OVERLAPPING_TOKENS = RuntimeLimit(
    "overlapping_tokens",
    "Where two added tokens overlap, llama.cpp takes the longer and the source the earlier.",
)
ASCII_STRIP = RuntimeLimit(
    "ascii_strip", "Beside a token that strips white space, llama.cpp strips only ASCII."
)
TOKEN_RULES = RuntimeLimit(
    "token_rules",
    "GGUF cannot say which added tokens strip spaces, match whole words only or match after normalizing.",
    False,
)
SPACE_PREFIX = RuntimeLimit(
    "space_prefix",
    "llama.cpp puts a space before the text and after every added token; the source leaves some of them out.",
)
SPACE_MARK = RuntimeLimit("space_mark", "llama.cpp takes a literal ▁ (U+2581) for its own mark of a space.")
SENTENCEPIECE = RuntimeLimit(
    "sentencepiece",
    "llama.cpp follows SentencePiece, which differs from tokenizer.json on white space and stacked marks.",
)
UNIGRAM_TIES = RuntimeLimit(
    "unigram_ties", "Of two splits with the same score, llama.cpp may take the other."
)
WORDPIECE_MARKS = RuntimeLimit(
    "wordpiece_marks",
    "With accents stripped, llama.cpp also loses Indic vowel signs and most of each Hangul syllable.",
)
WORDPIECE_CHARACTERS = RuntimeLimit(
    "wordpiece_characters",
    "The two sides disagree on which rare characters are spaces, controls or punctuation.",
)
LONG_WORDS = RuntimeLimit(
    "long_words", "WordPiece gives the unknown token for a very long word; llama.cpp splits it."
)
LONG_RUNS = RuntimeLimit(
    "long_runs",
    "On tens of thousands of characters without a break, llama.cpp crashes or splits differently.",
)
DECODED_SPACES = RuntimeLimit(
    "decoded_spaces",
    "Decoding has to guess at spaces beside punctuation and special tokens, and llama.cpp guesses otherwise.",
)

CATALOGUE = tuple(value for value in list(globals().values()) if isinstance(value, RuntimeLimit))

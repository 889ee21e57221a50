"""Experiments that take a limit's trigger out of a probe. The limit explains it if both sides then agree.

Each function returns its limit and the rewrite, or None where source and file cannot run into that limit.
"""

import re
from collections.abc import Callable, Iterable
from functools import cache

import regex
import tokenizers

from ...convert.vocab.entries import stands_for_spaces
from ...core.tokenizer import AddedToken
from ...runtime.vocab import LSTRIP, RSTRIP, Case
from ...text.added import WHITESPACE, any_of
from ...text.engines.fast import normalizer_of
from ...text.spelling import BYTE_LETTERS, SPACE_MARK
from . import limits
from .limits import RuntimeLimit
from .new_unicode import NEW_CHARACTERS
from .scene import Scene

Rewrite = tuple[RuntimeLimit, Callable[[Case], str]] | None

# Stands in for a token that is taken out, so that its neighbours do not join.
FILLER = "x"
SAFE_RUN = 5000


def _without_characters(limit: RuntimeLimit, triggers: Callable[[str], bool]) -> Rewrite:
    remembered = cache(triggers)
    return limit, lambda case: "".join(letter for letter in case.text if not remembered(letter))


def _without_tokens(scene: Scene, tokens: Iterable[int]) -> Callable[[Case], str]:
    spellings = scene.definition.tokens
    pattern = any_of(spellings[token] for token in tokens if token < len(spellings) and spellings[token])
    return lambda case: pattern.sub(FILLER, case.text)


def _without_spaces(
    left: Iterable[AddedToken], right: Iterable[AddedToken], needs: str = ""
) -> Callable[[str], str]:
    """Takes out the white space left of some tokens and right of others, where it matches `needs`."""
    after, before = (any_of(token.text for token in tokens).pattern for tokens in (left, right))
    pattern = regex.compile(f"[{WHITESPACE}]+(?={after})|(?<={before})[{WHITESPACE}]+")
    return lambda text: pattern.sub(lambda run: "" if re.search(needs, run[0]) else run[0], text)


def _long_runs(_: Scene) -> Rewrite:
    pattern = re.compile(rf"(?<!\S)(\S{{{SAFE_RUN}}})\S+|(?<!\s)(\s{{{SAFE_RUN}}})\s+")
    return limits.LONG_RUNS, lambda case: pattern.sub(r"\1\2", case.text)


def _nfc(scene: Scene) -> Rewrite:
    if not scene.definition.normalizer("NFC") or scene.definition.kind == "unigram":
        return None
    compose = tokenizers.normalizers.NFC().normalize_str
    return limits.NFC, lambda case: compose(case.text)


def _new_unicode(scene: Scene) -> Rewrite:
    if scene.definition.kind not in ("byte_bpe", "wordpiece"):
        return None
    return limits.NEW_UNICODE, lambda case: NEW_CHARACTERS.sub("", case.text)


def _missing_bytes(scene: Scene) -> Rewrite:
    definition = scene.definition
    added = {token.text for token in definition.added}
    missing = {
        byte for byte, letter in BYTE_LETTERS.items() if letter not in definition.ids or letter in added
    }
    if definition.kind != "byte_bpe" or not missing:
        return None
    return _without_characters(limits.MISSING_BYTES, lambda letter: not missing.isdisjoint(letter.encode()))


def _special_by_spelling(scene: Scene) -> Rewrite:
    by_mode = {parse: _without_tokens(scene, tokens) for parse, tokens in scene.retyped.items()}
    return limits.SPECIAL_BY_SPELLING, lambda case: by_mode[case.parse_special](case)


def _visible_tokens(scene: Scene) -> Rewrite:
    remove = _without_tokens(scene, scene.visible)
    return limits.VISIBLE_TOKENS, lambda case: case.text if case.parse_special else remove(case)


def _dropped_tokens(scene: Scene) -> Rewrite:
    dropped = (t.id for t in scene.definition.added if t.id >= scene.loaded.size and t.id not in scene.in_use)
    return limits.DROPPED_TOKENS, _without_tokens(scene, dropped)


def _overlapping_tokens(scene: Scene) -> Rewrite:
    pattern = any_of(token.text for token in scene.definition.added)

    def unless_overlapped(match: re.Match[str]) -> str:
        rivals = (pattern.match(match.string, start) for start in range(match.start() + 1, match.end()))
        overlapped = any(
            rival and rival.end() > match.end() and rival[0] != match[0] and len(rival[0]) >= len(match[0])
            for rival in rivals
        )
        return FILLER if overlapped else match[0]

    return limits.OVERLAPPING_TOKENS, lambda case: pattern.sub(unless_overlapped, case.text)


def _ascii_strip(scene: Scene) -> Rewrite:
    added, bits = scene.definition.added, scene.loaded.attributes
    remove = _without_spaces(
        (token for token in added if token.lstrip and bits.get(token.id, 0) & LSTRIP),
        (token for token in added if token.rstrip and bits.get(token.id, 0) & RSTRIP),
        needs=r"[^\x00-\x7f]",
    )
    return limits.ASCII_STRIP, lambda case: remove(case.text)


def _token_rules(scene: Scene) -> Rewrite:
    definition, bits = scene.definition, scene.loaded.attributes
    spare = [token for token in definition.added if token.id not in scene.in_use]
    remove_spaces = _without_spaces(
        (token for token in spare if token.lstrip != bool(bits.get(token.id, 0) & LSTRIP)),
        (token for token in spare if token.rstrip != bool(bits.get(token.id, 0) & RSTRIP)),
    )
    normalize = normalizer_of(definition)
    choosy = (t.id for t in spare if t.single_word or (t.normalized and normalize(t.text) != t.text))
    remove_tokens = _without_tokens(scene, choosy)
    return limits.TOKEN_RULES, lambda case: remove_spaces(remove_tokens(case))


def _space_mark(scene: Scene) -> Rewrite:
    definition = scene.definition
    if definition.kind != "wordpiece" and not any(stands_for_spaces(definition, t) for t in definition.added):
        return None
    return limits.SPACE_MARK, lambda case: case.text.replace(SPACE_MARK, " ")


def _wordpiece_marks(scene: Scene) -> Rewrite:
    normalize = normalizer_of(scene.definition)
    if scene.definition.kind != "wordpiece" or normalize("é") != "e":
        return None

    # llama.cpp keeps the first character of a decomposition, and that only if it is no mark.
    def loses_more(letter: str) -> bool:
        kept = normalize(letter).strip()
        return len(kept) > 1 or bool(regex.match(r"\p{M}", kept))

    return _without_characters(limits.WORDPIECE_MARKS, loses_more)


def _wordpiece_characters(scene: Scene) -> Rewrite:
    if scene.definition.kind != "wordpiece":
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

    return _without_characters(limits.WORDPIECE_CHARACTERS, classed_otherwise)


def _long_words(scene: Scene) -> Rewrite:
    longest = scene.definition.longest_word
    if not longest:
        return None
    pattern = regex.compile(rf"([^\s\p{{P}}]{{{longest}}})[^\s\p{{P}}]+")
    return limits.LONG_WORDS, lambda case: pattern.sub(r"\1", case.text)


REWRITES = (
    _long_runs, _dropped_tokens, _special_by_spelling, _visible_tokens, _ascii_strip, _token_rules,
    _overlapping_tokens, _nfc, _new_unicode, _missing_bytes, _space_mark, _wordpiece_characters,
    _wordpiece_marks, _long_words,
)  # fmt: skip

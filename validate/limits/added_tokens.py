"""Limits in how special and other added tokens are found in a text."""

import re
from collections.abc import Callable, Iterable

import regex

from ...core.tokenizer import AddedToken
from ...runtime.vocab import LSTRIP, RSTRIP, Case
from ...text.added import WHITESPACE, any_of
from ...text.engines.fast import normalizer_of
from ..vocab.pair import VocabPair
from .definition import Rewrite, RuntimeLimit, shown_by_rewrite

# Stands in for a token that is taken out, so that its neighbours do not join.
FILLER = "x"


@shown_by_rewrite(
    "special_by_spelling",
    "llama.cpp changes the type of some tokens, such as </s>, because of their spelling.",
    order=3,
)
def special_by_spelling(pair: VocabPair) -> Rewrite | None:
    by_mode = {parse: _without_tokens(pair, tokens) for parse, tokens in pair.retyped.items()}
    return lambda case: by_mode[case.parse_special](case)


@shown_by_rewrite(
    "visible_tokens",
    "A special token that is to be printed is also matched when special tokens are not parsed.",
    order=4,
)
def visible_tokens(pair: VocabPair) -> Rewrite | None:
    remove = _without_tokens(pair, pair.visible)
    return lambda case: case.text if case.parse_special else remove(case)


@shown_by_rewrite(
    "dropped_tokens", "Tokens that have no embedding row were dropped, and are plain text.", order=2
)
def dropped_tokens(pair: VocabPair) -> Rewrite | None:
    dropped = (t.id for t in pair.definition.added if t.id >= pair.loaded.size and t.id not in pair.in_use)
    return _without_tokens(pair, dropped)


@shown_by_rewrite(
    "overlapping_tokens",
    "Where two added tokens overlap, llama.cpp takes the longer and the source the earlier.",
    order=7,
)
def overlapping_tokens(pair: VocabPair) -> Rewrite | None:
    pattern = any_of(token.text for token in pair.definition.added)

    def unless_overlapped(match: re.Match[str]) -> str:
        others = (pattern.match(match.string, start) for start in range(match.start() + 1, match.end()))
        overlapped = any(
            alternative
            and alternative.end() > match.end()
            and alternative[0] != match[0]
            and len(alternative[0]) >= len(match[0])
            for alternative in others
        )
        return FILLER if overlapped else match[0]

    return lambda case: pattern.sub(unless_overlapped, case.text)


@shown_by_rewrite(
    "ascii_strip", "Beside a token that strips white space, llama.cpp strips only ASCII.", order=5
)
def ascii_strip(pair: VocabPair) -> Rewrite | None:
    added, bits = pair.definition.added, pair.loaded.attributes
    remove = _without_spaces(
        (token for token in added if token.lstrip and bits.get(token.id, 0) & LSTRIP),
        (token for token in added if token.rstrip and bits.get(token.id, 0) & RSTRIP),
        needs=r"[^\x00-\x7f]",
    )
    return lambda case: remove(case.text)


@shown_by_rewrite(
    "token_rules",
    "GGUF cannot say which added tokens strip spaces, match whole words only or match after normalizing.",
    order=6,
    allowed_in_chats=False,
)
def token_rules(pair: VocabPair) -> Rewrite | None:
    definition, bits = pair.definition, pair.loaded.attributes
    spare = [token for token in definition.added if token.id not in pair.in_use]
    remove_spaces = _without_spaces(
        (token for token in spare if token.lstrip != bool(bits.get(token.id, 0) & LSTRIP)),
        (token for token in spare if token.rstrip != bool(bits.get(token.id, 0) & RSTRIP)),
    )
    normalize = normalizer_of(definition)
    choosy = (t.id for t in spare if t.single_word or (t.normalized and normalize(t.text) != t.text))
    remove_tokens = _without_tokens(pair, choosy)
    return lambda case: remove_spaces(remove_tokens(case))


several_framing_tokens = RuntimeLimit(
    "several_framing_tokens",
    "The source puts several tokens before or after a plain text, and llama.cpp only the outermost. "
    "Write the others into the prompt, as a chat template does.",
)


def _without_tokens(pair: VocabPair, tokens: Iterable[int]) -> Callable[[Case], str]:
    spellings = pair.definition.tokens
    pattern = any_of(spellings[token] for token in tokens if token < len(spellings) and spellings[token])
    return lambda case: pattern.sub(FILLER, case.text)


def _without_spaces(
    left: Iterable[AddedToken], right: Iterable[AddedToken], needs: str = ""
) -> Callable[[str], str]:
    """Takes out the white space left of some tokens and right of others, where it matches `needs`."""
    after, before = (any_of(token.text for token in tokens).pattern for tokens in (left, right))
    pattern = regex.compile(f"[{WHITESPACE}]+(?={after})|(?<={before})[{WHITESPACE}]+")
    return lambda text: pattern.sub(lambda run: "" if re.search(needs, run[0]) else run[0], text)

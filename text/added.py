"""Finding added tokens in a text, as the tokenizers library does: leftmost first, then longest."""

import re
from collections.abc import Callable, Iterable, Sequence

from ..core.tokenizer import AddedToken, Ids

# Python's strip() would also take U+001C to U+001F, which Unicode does not count as white space.
WHITESPACE = "\t\n\v\f\r \x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(
    map(chr, range(0x2000, 0x200B))
)


def any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of the spellings; with none, matches nothing."""
    return re.compile("|".join(map(re.escape, sorted(set(spellings), key=lambda s: (-len(s), s)))) or "(?!)")


class AddedTokens:
    def __init__(self, tokens: Iterable[AddedToken]) -> None:
        self._by_text = {token.text: token for token in tokens}
        self.pattern = any_of(self._by_text)

    def split(self, text: str, parse_special: bool) -> list[str | AddedToken]:
        """The tokens, and the stretches of text between them without the white space that they strip."""
        parts: list[str | AddedToken] = []
        start = 0
        for match in self.pattern.finditer(text):
            token = self._by_text[match[0]]
            if token.special and not parse_special:
                continue
            before = text[start : match.start()]
            parts += [before.rstrip(WHITESPACE) if token.lstrip else before, token]
            start = len(text) - len(text[match.end() :].lstrip(WHITESPACE)) if token.rstrip else match.end()
        return [part for part in (*parts, text[start:]) if part]

    def encode(
        self, texts: Sequence[str], parse_special: bool, encode_plain: Callable[[list[str]], list[Ids]]
    ) -> list[Ids]:
        """`encode_plain` gets the stretches of all texts in one batch."""
        splits = [self.split(text, parse_special) for text in texts]
        plain = iter(encode_plain([part for parts in splits for part in parts if isinstance(part, str)]))
        return [
            [token for part in parts for token in (next(plain) if isinstance(part, str) else [part.id])]
            for parts in splits
        ]

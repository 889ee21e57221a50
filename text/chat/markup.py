"""Finding tags in a template's text."""

import re
from collections.abc import Iterable, Sequence

from ...core.tokenizer import AddedToken

TAG_SHAPE = r"<[^\s<>]{1,40}>|\[/?[A-Z_]{2,40}\]|◁[^\s◁▷]{1,40}▷"


class Markup:
    """A tag is an added token, or text in the shape of one."""

    def __init__(self, added: Iterable[AddedToken], template: str) -> None:
        self.added = {token.text: token for token in added if token.text.strip()}
        # Of thousands of added tokens, a template can write only those that it spells or is given.
        written = sorted((text for text in self.added if text in template), key=len, reverse=True)
        self._tag = re.compile("|".join([*map(re.escape, written), TAG_SHAPE]))

    def tags(self, text: str) -> list[str]:
        return self._tag.findall(text)

    def tokens(self, text: str) -> list[AddedToken]:
        return [self.added[tag] for tag in self.tags(text) if tag in self.added]

    def shared_start(self, one: str, other: str) -> str:
        """The longest start of both texts that does not end inside a tag."""
        end = shared_length(one, other)
        spans = (match.span() for text in (one, other) for match in self._tag.finditer(text))
        return one[: min((start for start, stop in spans if start < end < stop), default=end)]


def shared_length(one: Sequence[object], other: Sequence[object]) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((n for n, (a, b) in pairs if a != b), min(len(one), len(other)))


def tag_pair(tag: str) -> tuple[str, str]:
    """The opening and the closing form of a tag such as `<think>` or `[/THINK]`."""
    opening = tag[0] + tag[1:].removeprefix("/")
    return opening, f"{opening[0]}/{opening[1:]}"

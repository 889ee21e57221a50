"""An engine together with what the source's settings and the recipe add to it: the `Tokenizer`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, pairwise
from typing import Any

from ..core.tokenizer import AddedToken, Definition, Ids
from .added import AddedTokens
from .engines.classes import ClassEngine
from .engines.engine import Engine, Framing
from .spelling import piece_bytes

# A longer text is cut where the characters around the cut get the same ids either way.
LONG_TEXT, CUT_CONTEXT, CUTS_TRIED = 1 << 18, 2048, 16
WORD_END = re.compile(r"(?<=[^\W\d])(?=\W)")


@dataclass(frozen=True, eq=False)
class Reference:
    """`own_class` is the repository's class if it was loaded, even where a file gives the ids."""

    engine: Engine
    reference: str
    notes: tuple[str, ...]
    special_tokens: Mapping[str, str]
    special_ids: Mapping[str, int]
    framing: Framing
    templates: Mapping[str, str]
    own_class: ClassEngine | None

    @property
    def definition(self) -> Definition:
        return self.engine.definition

    @property
    def added_tokens(self) -> tuple[AddedToken, ...]:
        return self.definition.added

    @property
    def overrides_chat(self) -> bool:
        return self.own_class is not None and self.own_class.overrides_chat

    def encode(
        self, texts: Sequence[str], *, add_special: bool = False, parse_special: bool = True
    ) -> list[Ids]:
        short = iter(self.engine.encode([text for text in texts if len(text) <= LONG_TEXT], parse_special))
        rows = [self._in_pieces(t, parse_special) if len(t) > LONG_TEXT else next(short) for t in texts]
        before, after = self.framing
        if add_special and (before or after):
            return [[*before, *ids, *after] for ids in rows]
        return rows

    def encode_continuation(self, texts: Sequence[str], *, parse_special: bool = True) -> list[Ids]:
        if self.definition.space_prefix == "never":
            return self.engine.encode(texts, parse_special)
        # Only the stretch before the first added token would get a space that the model never wrote.
        heads, tails = [], []
        for text in texts:
            first = next(iter(self._added.split(text, parse_special)), "")
            heads.append(first if isinstance(first, str) else "")
            tails.append(text[len(heads[-1]) :])
        pairs = zip(self.engine.encode_bare(heads), self.engine.encode(tails, parse_special), strict=True)
        return [head + tail for head, tail in pairs]

    def decode(self, batch: Sequence[Sequence[int]]) -> list[str]:
        return self.engine.decode(batch)

    def token_id(self, text: str) -> int | None:
        return self.definition.ids.get(text)

    def token_bytes(self, token: int) -> bytes:
        piece = self.definition.tokens[token]
        added = self._added_by_id.get(token)
        # Gemma's added tokens include runs of ▁, which stand for spaces as in any other token.
        if added and (added.special or self.definition.kind in ("byte_bpe", "wordpiece")):
            return piece.encode()
        return piece_bytes(self.definition, piece)

    def render_override(self, chats: Sequence[Mapping[str, Any]]) -> list[str | None]:
        if self.own_class:
            return self.own_class.render(chats)
        return [None] * len(chats)

    def _in_pieces(self, text: str, parse_special: bool) -> Ids:
        """The tokenizers library takes over 150 bytes of memory for each character of one text."""
        cuts = [0]
        for near in range(LONG_TEXT, len(text) - CUT_CONTEXT, LONG_TEXT):
            places = (
                found.start()
                for found in islice(WORD_END.finditer(text, near, near + CUT_CONTEXT), CUTS_TRIED)
            )
            cuts += islice((at for at in places if self._may_cut(text, at, parse_special)), 1)
        first, *later = (text[start:stop] for start, stop in pairwise([*cuts, len(text)]))
        [ids] = self.engine.encode([first], parse_special)
        for piece in later:
            ids += self.encode_continuation([piece], parse_special=parse_special)[0]
        return ids

    def _may_cut(self, text: str, at: int, parse_special: bool) -> bool:
        before, after = text[at - CUT_CONTEXT : at], text[at : at + CUT_CONTEXT]
        whole, start = self.engine.encode([before + after, before], parse_special)
        return whole == start + self.encode_continuation([after], parse_special=parse_special)[0]

    @cached_property
    def _added(self) -> AddedTokens:
        return AddedTokens(self.added_tokens)

    @cached_property
    def _added_by_id(self) -> Mapping[int, AddedToken]:
        return {token.id: token for token in self.added_tokens}

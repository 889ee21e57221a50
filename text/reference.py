"""An engine together with what the source's settings and the recipe add to it: the `Tokenizer`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ..core.tokenizer import AddedToken, Definition, Ids
from .added import AddedTokens
from .engines.classes import ClassEngine
from .engines.engine import Engine, Framing
from .spelling import piece_bytes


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
        rows = self.engine.encode(texts, parse_special)
        before, after = self.framing
        return [[*before, *ids, *after] for ids in rows] if add_special and (before or after) else rows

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
        return self.own_class.render(chats) if self.own_class else [None] * len(chats)

    @cached_property
    def _added(self) -> AddedTokens:
        return AddedTokens(self.added_tokens)

    @cached_property
    def _added_by_id(self) -> Mapping[int, AddedToken]:
        return {token.id: token for token in self.added_tokens}

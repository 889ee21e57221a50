"""How every stage sees a model's own tokenizer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Protocol

Ids = list[int]

# `byte_bpe` merges bytes inside the words of a regex; `spm_bpe` merges characters, with ▁ for a space.
Kind = Literal["byte_bpe", "spm_bpe", "unigram", "wordpiece"]


@dataclass(frozen=True)
class AddedToken:
    """A token that is found in the text before the rest is split. A `special` one is markup, not text.

    A `normalized` one is looked for after the normalizers have run, on the text and on its own spelling.
    """

    id: int
    text: str
    special: bool = False
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False
    normalized: bool = False


@dataclass(frozen=True, eq=False)
class Definition:
    """What a tokenizer consists of, whichever files it came from.

    `tokens` are spelled as tokenizer.json spells them, with "" for an id that has no token. A merge is its
    two parts with a space between. `normalizers` and `splitters` are flat lists of steps in the notation of
    tokenizer.json. `space_prefix` says which stretches of text between added tokens get a space in front.
    `tiktoken_pattern` is the regex of a rank file, as tiktoken reads it; `splitters` has its translation.
    """

    kind: Kind
    tokens: tuple[str, ...]
    merges: tuple[str, ...] = ()
    scores: tuple[float, ...] = ()
    added: tuple[AddedToken, ...] = ()
    unused: frozenset[int] = frozenset()
    unknown_id: int | None = None
    normalizers: tuple[Mapping[str, Any], ...] = ()
    splitters: tuple[Mapping[str, Any], ...] = ()
    space_prefix: Literal["never", "first", "always"] = "never"
    ignore_merges: bool = False
    tiktoken_pattern: str = ""
    subword_prefix: str = ""
    longest_word: int | None = None

    @cached_property
    def ids(self) -> Mapping[str, int]:
        """Of two tokens with one spelling, the later one is the one that text reaches."""
        return {token: token_id for token_id, token in enumerate(self.tokens) if token}

    def normalizer(self, kind: str) -> Mapping[str, Any] | None:
        return next((step for step in self.normalizers if step["type"] == kind), None)


class Tokenizer(Protocol):
    """The reference: the ids that the model was trained on."""

    def __hash__(self) -> int:
        """By identity: the gate remembers its work for each open tokenizer."""

    @property
    def reference(self) -> str:
        """The file or class that gives the ids."""

    @property
    def notes(self) -> tuple[str, ...]:
        """Which reference was chosen and why, and where the source disagrees with itself."""

    @property
    def definition(self) -> Definition: ...

    @property
    def added_tokens(self) -> tuple[AddedToken, ...]: ...

    @property
    def special_tokens(self) -> Mapping[str, str]:
        """`bos_token` and the like, as chat templates see them."""

    @property
    def special_ids(self) -> Mapping[str, int]:
        """The ids of `bos`, `eos`, `unk`, `sep`, `pad` and `mask`, where any file of the source has them."""

    @property
    def framing(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The ids that `add_special` puts before and after a text."""

    @property
    def templates(self) -> Mapping[str, str]:
        """Chat templates by name. The main one is `default`."""

    @property
    def overrides_chat(self) -> bool:
        """Whether the repository's class has an `apply_chat_template` of its own."""

    def encode(
        self, texts: Sequence[str], *, add_special: bool = False, parse_special: bool = True
    ) -> list[Ids]:
        """On all cores. Without `parse_special`, the spelling of a special token is plain text."""

    def encode_continuation(self, texts: Sequence[str], *, parse_special: bool = True) -> list[Ids]:
        """Texts that carry on from other tokens: no framing and no implicit leading space."""

    def decode(self, batch: Sequence[Sequence[int]]) -> list[str]:
        """Special tokens are spelled out, and spaces are not cleaned up."""

    def token_id(self, text: str) -> int | None:
        """The id of the token that `definition.tokens` spells so."""

    def token_bytes(self, token: int) -> bytes:
        """What the token adds to a text in its middle."""

    def render_override(self, chats: Sequence[Mapping[str, Any]]) -> list[str | None]:
        """The class's own rendering of each chat, or None where it raises. Needs `overrides_chat`.

        A chat holds the keyword arguments of `apply_chat_template`, with the messages as `conversation`.
        """

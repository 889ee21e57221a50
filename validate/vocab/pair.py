"""What the experiments know of a file and its source."""

from dataclasses import dataclass, field
from functools import cached_property

from gguf.constants import TokenType

from ...core.tokenizer import Definition, Tokenizer
from ...formats import vocab as keys
from ...formats.header import Header
from ...formats.vocab import TokenRoles
from ...recipes.tokenizer_table import TokenizerTable
from ...runtime.keys import keys_read
from ...runtime.vocab import CONTROL, UNKNOWN, USER_DEFINED, LoadedVocab
from .probes import ProbeOptions
from .reference_ids import ReferenceIds

TYPE_BITS = {TokenType.UNKNOWN: UNKNOWN, TokenType.CONTROL: CONTROL, TokenType.USER_DEFINED: USER_DEFINED}


@dataclass(frozen=True)
class VocabSource:
    """All that a verdict on a vocabulary depends on, apart from the file."""

    tokenizer: Tokenizer
    table: TokenizerTable
    roles: TokenRoles
    options: ProbeOptions


@dataclass(frozen=True)
class VocabPair:
    """`visible` special tokens are printed on purpose. `in_use` are those that chats and stopping need."""

    reference: ReferenceIds
    header: Header
    loaded: LoadedVocab
    visible: frozenset[int]
    in_use: frozenset[int]
    _keys_read: dict[str, bool] = field(default_factory=dict, init=False, compare=False)

    @property
    def definition(self) -> Definition:
        return self.reference.tokenizer.definition

    def spelling(self, token: int) -> str:
        """As the file has it, with U+FFFD for bytes that are no text."""
        text: str = self.header.get(keys.TOKENS)[token]
        return text.encode(errors="surrogateescape").decode(errors="replace")

    def reads(self, key: str) -> bool:
        """Whether libllama looks at this key of the file. A build that is older than the key does not."""
        if key not in self._keys_read:
            vocabulary = keys.vocabulary_keys(self.header.metadata)
            found = keys_read(vocabulary, {key: vocabulary[key]}, vocab_only=True)
            self._keys_read[key] = bool(found)
        return self._keys_read[key]

    @cached_property
    def retyped(self) -> dict[bool, list[int]]:
        """The tokens that libllama matches otherwise than their type in the file says, by `parse_special`."""
        types = self.header.get(keys.TYPES) or [TokenType.NORMAL] * self.loaded.size
        typed = {
            token: TYPE_BITS[kind]
            for token, kind in enumerate(types[: self.loaded.size])
            if kind in TYPE_BITS
        }
        return {
            parse: [
                token
                for token in sorted({*typed, *self.loaded.attributes})
                if _matched(typed.get(token, 0), parse)
                != _matched(self.loaded.attributes.get(token, 0), parse)
            ]
            for parse in (True, False)
        }


def _matched(bits: int, parse_special: bool) -> bool:
    if bits & (CONTROL | UNKNOWN):
        return parse_special
    return bool(bits & USER_DEFINED)

"""The spelling, type and score of each token, as llama.cpp wants them."""

from collections.abc import Mapping
from dataclasses import dataclass

from gguf.constants import TokenType

from ...core.tokenizer import AddedToken, Definition, Tokenizer
from ...formats.vocab import TokenRoles
from ...recipes.tokenizer_table import TokenizerTable
from ...text.naming import recipe_token
from ...text.spelling import BYTE_TOKEN, SPACE_MARK

# llama.cpp's Unigram tokenizer matches UNUSED tokens too, unless their score forbids it.
NEVER_CHOSEN = -1e9


@dataclass(frozen=True)
class Entries:
    """`scores` is empty for the kinds that have none. `fillers` are the ids that stand for no token."""

    tokens: tuple[str, ...]
    types: tuple[int, ...]
    scores: tuple[float, ...]
    fillers: frozenset[int]


def vocab_entries(tokenizer: Tokenizer, table: TokenizerTable, roles: TokenRoles, size: int) -> Entries:
    definition = tokenizer.definition
    odd_types = _odd_types(definition, table, roles)
    tokens = [*_spellings(definition, odd_types)[:size], *[""] * (size - len(definition.tokens))]
    # llama.cpp aborts on two tokens with one spelling, and reads a spelling only up to a NUL.
    last = {token: token_id for token_id, token in enumerate(tokens)}
    fillers = frozenset(n for n, token in enumerate(tokens) if not token or "\0" in token or last[token] != n)
    types = [int(TokenType.NORMAL)] * size
    for token_id, token_type in {**odd_types, **dict.fromkeys(fillers, TokenType.UNUSED)}.items():
        if token_id < size:
            types[token_id] = int(token_type)
    scores = _scores(definition, size)
    for token_id in fillers:
        tokens[token_id] = f"[PAD{token_id}]"
        while tokens[token_id] in last:
            tokens[token_id] += "_"
        if scores:
            scores[token_id] = NEVER_CHOSEN
    return Entries(tuple(tokens), tuple(types), tuple(scores), fillers)


def visible_tokens(definition: Definition, table: TokenizerTable, roles: TokenRoles) -> frozenset[int]:
    """Special tokens that are to be printed all the same."""
    named = [recipe_token(definition, text, "tokenizer.visible") for text in table.visible]
    typed = [definition.ids.get(text) for text, kind in table.token_types.items() if kind == "user_defined"]
    wanted = {*roles.visible, *named, *typed}
    return frozenset(token.id for token in definition.added if token.special and token.id in wanted)


def stands_for_spaces(definition: Definition, token: AddedToken) -> bool:
    """Gemma's runs of ▁. llama.cpp would print them as they are spelled, unless they are plain tokens."""
    return definition.kind in ("spm_bpe", "unigram") and not token.special and SPACE_MARK in token.text


def _odd_types(definition: Definition, table: TokenizerTable, roles: TokenRoles) -> dict[int, TokenType]:
    """The types other than NORMAL. Later rules win."""
    types = dict.fromkeys(definition.unused, TokenType.UNUSED)
    visible = visible_tokens(definition, table, roles)
    for token in definition.added:
        if token.special and token.id not in visible:
            types[token.id] = TokenType.UNKNOWN if token.id == definition.unknown_id else TokenType.CONTROL
        elif not stands_for_spaces(definition, token):
            types[token.id] = TokenType.USER_DEFINED
    if definition.kind in ("spm_bpe", "unigram"):
        for token_id, text in enumerate(definition.tokens):
            if BYTE_TOKEN.fullmatch(text):
                types.setdefault(token_id, TokenType.BYTE)
    for text, kind in table.token_types.items():
        types[recipe_token(definition, text, "tokenizer.token_types")] = TokenType[kind.upper()]
    return types


def _spellings(definition: Definition, odd_types: Mapping[int, TokenType]) -> list[str]:
    if definition.kind != "wordpiece":
        return list(definition.tokens)

    # WordPiece marks the pieces that continue a word; llama.cpp marks those that start one.
    def respell(piece: str) -> str:
        rest = piece.removeprefix(definition.subword_prefix)
        return rest if rest and rest != piece else SPACE_MARK + piece

    return [
        piece if not piece or n in odd_types else respell(piece) for n, piece in enumerate(definition.tokens)
    ]


def _scores(definition: Definition, size: int) -> list[float]:
    if definition.kind not in ("spm_bpe", "unigram"):
        return []
    if definition.scores:
        return [*definition.scores[:size], *[0.0] * (size - len(definition.scores))]
    # llama.cpp merges the pair whose result scores highest, so a token's score is its place among the merges.
    places = {token: place for place, token in enumerate(merge_results(definition))}
    return [-float(places.get(token_id, len(places))) for token_id in range(size)]


def merge_results(definition: Definition) -> list[int]:
    """The tokens that merges make, in the order of their first merges."""
    made = dict.fromkeys([merge.replace(" ", "") for merge in definition.merges])
    return [definition.ids[text] for text in made if text in definition.ids]

"""Reading a file's tokens, types, merges and other lists back, and comparing each entry with the source."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from gguf.constants import TokenType

from ...convert.vocab.entries import Entries, merge_results, stands_for_spaces
from ...convert.vocab.metadata import MODELS, charsmap, file_merges, own_keys, special_ids
from ...convert.vocab.size import PLACEHOLDER, list_tokens, tokens_in_use, undroppable
from ...core.tokenizer import Definition
from ...formats import vocab as keys
from ...formats.header import Header, f32
from ...formats.report import Effect
from ...text.differences import scores_fall
from ...text.spelling import SPACE_MARK
from .pair import VocabSource

# Added tokens get renamed. More plain tokens than this do not differ by damage, but by training.
DAMAGED_TOKENS = 16

# Each role that llama.cpp reads, with those whose token may stand in for it.
TOKEN_ROLES = {
    "bos": ("eos",), "eos": ("sep",), "unk": (), "sep": ("eos",), "mask": (),
    "fim_pre": (), "fim_suf": (), "fim_mid": (),
    "prefix": ("fim_pre",), "suffix": ("fim_suf",), "middle": ("fim_mid",),
}  # fmt: skip
BPE_MODELS = ("gpt2", "gemma4")
HIDDEN = {TokenType.CONTROL, TokenType.UNKNOWN}
TYPE_NAMES = {int(kind): kind.name for kind in TokenType}


@dataclass(frozen=True)
class Mismatch:
    """`text` is the first entry that differs, as the source has it."""

    key: str
    text: str
    cause: str
    count: int = 1
    effect: Effect = "text"


def array(header: Header, key: str) -> Sequence[Any]:
    """Empty if the key is absent or holds no array."""
    value = header.get(key)
    return value if isinstance(value, tuple) else ()


def mismatches(header: Header, source: VocabSource, entries: Entries) -> Iterator[Mismatch]:
    """`entries` are what ggufpress would write for a file of as many tokens."""
    definition = source.tokenizer.definition
    model = header.get(keys.MODEL)
    if model != MODELS[definition.kind] and not (definition.kind == "spm_bpe" and model in BPE_MODELS):
        yield Mismatch(
            keys.MODEL,
            "",
            f"The file's tokenizer is {model!r}, which cannot run a {definition.kind} vocabulary.",
        )
        return
    yield from _tokens(header, source, entries)
    yield from _types(header, source, entries)
    yield from _merges(header, definition) if model in BPE_MODELS else _scores(header, definition, entries)
    if model == "t5" and bytes(
        byte & 0xFF for byte in array(header, keys.CHARSMAP) if isinstance(byte, int)
    ) != charsmap(definition):
        yield Mismatch(keys.CHARSMAP, "", "The normalizer's character map is not the source's.")
    yield from _special_ids(header, source)
    yield from _stray_ids(header, source)
    yield from _own_keys(header, definition)


def misspelled(header: Header, definition: Definition, entries: Entries) -> list[int]:
    """The ids under which the file has another token than the source."""
    # llama.cpp's script writes these two kinds of token in ways that are as good as ours.
    spaced = {
        t.id: t.text.replace(SPACE_MARK, " ") for t in definition.added if stands_for_spaces(definition, t)
    }

    def as_good(token: int, text: str) -> bool:
        bracketed = (
            definition.kind == "wordpiece"
            and text == definition.tokens[token]
            and text[:1] + text[-1:] == "[]"
        )
        return bracketed or text == spaced.get(token)

    pairs = enumerate(zip(array(header, keys.TOKENS), entries.tokens, strict=False))
    return [
        n for n, (text, ours) in pairs if text != ours and n not in entries.fillers and not as_good(n, text)
    ]


def made_for_another(header: Header, source: VocabSource, entries: Entries) -> str | None:
    """Why the file's tensors cannot be meant for the source's vocabulary; None if they can."""
    tokenizer = source.tokenizer
    tokens = array(header, keys.TOKENS)
    definition = tokenizer.definition
    lacking = undroppable(tokenizer, source.table, source.roles, len(entries.tokens))
    if lacking:
        return f"It has {len(entries.tokens):,} tokens, and no row for {list_tokens(tokenizer, lacking)}."
    types = array(header, keys.TYPES)
    # Padding that the source has no token for is typed so, or is named as llama.cpp's script names it.
    beyond = range(len(definition.tokens), min(len(tokens), len(types)))
    real = [n for n in beyond if types[n] != TokenType.UNUSED and not PLACEHOLDER.fullmatch(str(tokens[n]))]
    if real:
        return f"It has the token {tokens[real[0]]!r} ({real[0]}), which the source lacks."
    added = {token.id for token in definition.added}
    wrong = [token for token in misspelled(header, definition, entries) if token not in added]
    if len(wrong) > DAMAGED_TOKENS:
        found, wanted = tokens[wrong[0]], entries.tokens[wrong[0]]
        return f"{len(wrong):,} tokens differ: {wrong[0]} is {found!r}, and {wanted!r} in the source."
    return None


def _effect(source: VocabSource, tokens: Sequence[int], otherwise: Effect) -> Effect:
    if tokens_in_use(source.tokenizer, source.roles).isdisjoint(tokens):
        return otherwise
    return "chat"


def _tokens(header: Header, source: VocabSource, entries: Entries) -> Iterator[Mismatch]:
    tokenizer = source.tokenizer
    tokens = array(header, keys.TOKENS)
    wrong = misspelled(header, tokenizer.definition, entries)
    if wrong:
        cause = f"Token {wrong[0]} is {tokens[wrong[0]]!r} in the file."
        # Ordinary text holds no markup, such as T5's sentinels.
        markup = {token.id for token in tokenizer.added_tokens if token.special}
        effect = _effect(source, wrong, "rare" if markup.issuperset(wrong) else "text")
        yield Mismatch(keys.TOKENS, entries.tokens[wrong[0]], cause, len(wrong), effect)
    lacking = undroppable(tokenizer, source.table, source.roles, len(tokens))
    if lacking:
        cause = f"The file has {len(tokens):,} tokens, and lacks {list_tokens(tokenizer, lacking)}."
        yield Mismatch(
            keys.TOKENS,
            tokenizer.definition.tokens[lacking[0]],
            cause,
            len(lacking),
            _effect(source, lacking, "rare"),
        )


def _types(header: Header, source: VocabSource, entries: Entries) -> Iterator[Mismatch]:
    tokens = array(header, keys.TOKENS)
    types = array(header, keys.TYPES)
    if len(types) != len(tokens):
        yield Mismatch(
            keys.TYPES, "", f"The file has {len(types):,} types for {len(tokens):,} tokens.", effect="chat"
        )
        return

    def as_good(token: int) -> bool:
        spaces = (
            types[token] == TokenType.USER_DEFINED
            and tokens[token] != entries.tokens[token]
            and token not in entries.fillers
        )
        return spaces or {types[token], entries.types[token]} <= HIDDEN

    wrong = [n for n, kind in enumerate(entries.types) if types[n] != kind and not as_good(n)]
    if wrong:
        first = wrong[0]
        found = TYPE_NAMES.get(types[first], types[first])
        wanted = TYPE_NAMES[entries.types[first]]
        cause = f"Token {first}, {entries.tokens[first]!r}, is typed {found}, and should be {wanted}."
        # A marker that is printed or hidden wrongly still encodes as one token; a NORMAL one does not.
        broken = [
            n for n in wrong if types[n] not in (*HIDDEN, TokenType.USER_DEFINED) or n in source.roles.visible
        ]
        yield Mismatch(keys.TYPES, entries.tokens[first], cause, len(wrong), _effect(source, broken, "rare"))


def _merges(header: Header, definition: Definition) -> Iterator[Mismatch]:
    merges = array(header, keys.MERGES)
    wanted = file_merges(definition)
    if merges == wanted:
        return
    missing = set(wanted).difference(merges)
    extra = set(merges).difference(wanted)
    if missing:
        first = next(merge for merge in wanted if merge in missing)
        yield Mismatch(
            keys.MERGES, first, f"The file lacks merge {wanted.index(first)}, {first!r}.", len(missing)
        )
    elif extra:
        first = next(merge for merge in merges if merge in extra)
        yield Mismatch(
            keys.MERGES, "", f"The file has the merge {first!r}, which the source lacks.", len(extra)
        )
    # The merges that make one token from ranks have no order among themselves.
    elif moved := [
        m for m, own in zip(wanted, merges, strict=False) if m.replace(" ", "") != own.replace(" ", "")
    ]:
        yield Mismatch(
            keys.MERGES,
            moved[0],
            f"Merge {wanted.index(moved[0])}, {moved[0]!r}, is out of place.",
            len(moved),
        )


def _scores(header: Header, definition: Definition, entries: Entries) -> Iterator[Mismatch]:
    scores = array(header, keys.SCORES)
    if not entries.scores:
        return
    if len(scores) != len(entries.tokens) or not all(isinstance(score, int | float) for score in scores):
        yield Mismatch(
            keys.SCORES, "", f"The file has {len(scores):,} scores for {len(entries.tokens):,} tokens."
        )
    elif definition.merges:
        # Any scores will do that put the merges in their order.
        made = [token for token in merge_results(definition) if token < len(scores)]
        if not scores_fall([scores[token] for token in made]):
            yield Mismatch(keys.SCORES, "", "The scores do not put the merges in the source's order.")
    else:
        wanted = f32(entries.scores).data
        wrong = [
            n for n, kind in enumerate(entries.types) if kind == TokenType.NORMAL and scores[n] != wanted[n]
        ]
        if wrong:
            cause = f"Token {wrong[0]} scores {scores[wrong[0]]:g}, and should score {wanted[wrong[0]]:g}."
            yield Mismatch(keys.SCORES, entries.tokens[wrong[0]], cause, len(wrong))


def _special_ids(header: Header, source: VocabSource) -> Iterator[Mismatch]:
    tokenizer = source.tokenizer
    ours = special_ids(tokenizer, source.roles)
    for role, own in tokenizer.special_ids.items():
        found = header.get(keys.id_key(role))
        if role in ours and found is not None and found not in (own, ours[role]):
            used = any(f"{role}_token" in template for template in tokenizer.templates.values())
            if role == "pad" and not used:  # llama.cpp pads no batch.
                continue
            cause = f"{keys.id_key(role)} is {found!r}, and the source's is {own}."
            yield Mismatch(
                keys.id_key(role), tokenizer.definition.tokens[own], cause, effect="chat" if used else "rare"
            )


def _stray_ids(header: Header, source: VocabSource) -> Iterator[Mismatch]:
    """Ids for roles that the source gives no token. Stop ids are a matter for the chat checks."""
    tokenizer = source.tokenizer
    ours = {"unk": tokenizer.definition.unknown_id} | special_ids(tokenizer, source.roles)
    for role, same_as in TOKEN_ROLES.items():
        found = header.get(keys.id_key(role))
        if (
            found is not None
            and role not in tokenizer.special_ids
            and found not in map(ours.get, (role, *same_as))
        ):
            cause = f"{keys.id_key(role)} is {found!r}, and the source gives no token that role."
            yield Mismatch(keys.id_key(role), "", cause, effect="rare")


def _own_keys(header: Header, definition: Definition) -> Iterator[Mismatch]:
    """A file need not have these keys. One that has any must have them all, and right."""
    wanted = own_keys(definition)
    for key in wanted if any(key in header.metadata for key in wanted) else ():
        if header.get(key, ()) != wanted[key].data:
            yield Mismatch(key, "", f"{key} does not say what the source does.", effect="rare")

"""Limits of vocabularies that mark a space with ▁."""

import math
import operator
import re
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import tokenizers
from sentencepiece import SentencePieceNormalizer, SentencePieceProcessor
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from ...convert.vocab.encoding import FIRST_HIGH_BYTE, collapses_spaces, lacks_bytes
from ...convert.vocab.entries import stands_for_spaces
from ...convert.vocab.metadata import charsmap
from ...core.tokenizer import Definition, Ids
from ...runtime.vocab import Case
from ...text.added import AddedTokens
from ...text.engines.fast import assemble, normalizer_of
from ...text.engines.sentence_piece import COLLAPSE_SPACES
from ...text.spelling import SPACE_MARK
from ..vocab.pair import VocabPair
from .definition import (
    Reading,
    Rewrite,
    between_added_tokens,
    shown_by_reading,
    shown_by_rewrite,
    without_characters,
)


def _without_space_prefix(pair: VocabPair) -> str:
    if pair.definition.space_prefix != "first":
        return ""
    return (
        'A file built with tokenizer.pre = "sarvam-moe" has the source\'s spaces, '
        "but older versions of llama.cpp give wrong ids for it."
    )


@shown_by_reading(
    "space_prefix",
    "llama.cpp puts a space before the text and after every added token; the source leaves some of them out.",
    order=3,
    alternative=_without_space_prefix,
)
def space_prefix(pair: VocabPair) -> Reading | None:
    tokenizer = pair.reference.tokenizer
    if pair.definition.kind != "spm_bpe" or pair.definition.space_prefix == "never":
        return None

    def with_space(texts: list[str]) -> list[Ids]:
        return tokenizer.encode_continuation([f" {text}" for text in texts], parse_special=False)

    def unspaced(ids: Ids) -> bytes:
        return b"".join(map(tokenizer.token_bytes, ids)).replace(b" ", b"")

    def experiment(cases: Sequence[Case], actual: Sequence[Ids]) -> list[bool]:
        rows = zip(
            _stretch_by_stretch(pair, with_space, cases), actual, pair.reference.ids(cases), strict=True
        )
        return [ids == runtime and unspaced(ids) == unspaced(expected) for ids, runtime, expected in rows]

    return experiment


@shown_by_reading(
    "missing_spaces",
    "The source puts a space before each stretch of text. Without byte tokens, "
    "llama.cpp can put one only at the start.",
    order=6,
)
def missing_spaces(pair: VocabPair) -> Reading | None:
    tokenizer, definition = pair.reference.tokenizer, pair.definition
    if not lacks_bytes(definition) or definition.space_prefix != "always":
        return None
    added = AddedTokens(definition.added)

    def as_llama_cpp(texts: Sequence[str], parse_special: bool) -> list[Ids]:
        spaced = []
        for text in texts:
            first = next(iter(added.split(text, parse_special)), None)
            gets_space = isinstance(first, str) and not first.startswith((" ", SPACE_MARK))
            spaced.append(f" {text}" if gets_space else text)
        return added.encode(
            spaced, parse_special, lambda parts: tokenizer.encode_continuation(parts, parse_special=False)
        )

    def experiment(cases: Sequence[Case], actual: Sequence[Ids]) -> list[bool]:
        return list(map(operator.eq, pair.reference.ids_by(as_llama_cpp, cases), actual))

    return experiment


@shown_by_rewrite(
    "unknown_characters",
    "For a character that the vocabulary lacks, the source gives bytes or its unknown token, "
    "and llama.cpp cannot do the same.",
    order=15,
)
def unknown_characters(pair: VocabPair) -> Rewrite | None:
    """llama.cpp's Unigram has no fallback on bytes, and its BPE none on the unknown token."""
    definition = pair.definition
    if not (lacks_bytes(definition) or (definition.kind == "unigram" and FIRST_HIGH_BYTE in definition.ids)):
        return None
    normalize = normalizer_of(definition)
    remove = without_characters(
        lambda letter: any(part not in definition.ids for part in normalize(letter).replace(" ", SPACE_MARK))
    )
    return between_added_tokens(definition, lambda text: remove(Case(text)))


@shown_by_rewrite(
    "normalizer",
    "The source normalizes characters or white space (such as by NFKC) before it splits text; llama.cpp "
    "does not.",
    order=8,
)
def normalizer(pair: VocabPair) -> Rewrite | None:
    definition = pair.definition
    kinds = ("NFKC", "NFKD", "NFD", *(["Precompiled"] if definition.kind == "spm_bpe" else []))
    steps = [step for step in definition.normalizers if step["type"] in kinds]
    trims = definition.kind == "spm_bpe" and COLLAPSE_SPACES in definition.normalizers
    if definition.kind == "wordpiece" or not (steps or trims):
        return None
    normalize = assemble(tokenizers.models.BPE(), steps, ()).normalizer.normalize_str
    if definition.kind == "spm_bpe" and charsmap(
        definition
    ):  # The two libraries apply such a map differently.
        proto = ModelProto()
        proto.normalizer_spec.precompiled_charsmap = charsmap(definition)
        spec = proto.normalizer_spec
        spec.add_dummy_prefix = spec.escape_whitespaces = spec.remove_extra_whitespaces = False
        normalize = SentencePieceNormalizer(model_proto=proto.SerializeToString()).normalize

    def rewrite(text: str) -> str:
        if trims:
            return re.sub(" +", " ", normalize(text)).strip(" ")
        return str(normalize(text))

    return between_added_tokens(definition, rewrite)


@shown_by_rewrite("space_mark", "llama.cpp takes a literal ▁ (U+2581) for its own mark of a space.", order=11)
def space_mark(pair: VocabPair) -> Rewrite | None:
    definition = pair.definition
    if definition.kind != "wordpiece" and not any(stands_for_spaces(definition, t) for t in definition.added):
        return None
    return lambda case: case.text.replace(SPACE_MARK, " ")


@shown_by_reading(
    "sentencepiece",
    "llama.cpp follows SentencePiece, which differs from tokenizer.json on white space and stacked marks.",
    order=5,
)
def sentencepiece(pair: VocabPair) -> Reading | None:
    definition = pair.definition
    kinds = {
        step["type"]
        for step in (*definition.normalizers, *definition.splitters)
        if step.get("pattern") != COLLAPSE_SPACES["pattern"]
    }
    # Any other step, such as lowering the case, is more than a difference between the two libraries.
    if definition.kind != "unigram" or kinds - {"Precompiled", "NFKC", "Strip", "WhitespaceSplit"} != {
        "Metaspace"
    }:
        return None
    processor = cache(lambda: _as_sentencepiece(definition))

    def encode(texts: list[str]) -> list[Ids]:
        rows: list[Ids] = processor().encode(texts)
        for place, text in enumerate(texts):
            # llama.cpp puts the first space before the first word, so a stretch without words gets none.
            if not text.strip(" ") and not collapses_spaces(definition):
                [rows[place]] = pair.reference.tokenizer.encode_continuation([text])
        return rows

    def experiment(cases: Sequence[Case], actual: Sequence[Ids]) -> list[bool]:
        rows = zip(_stretch_by_stretch(pair, encode, cases), actual, strict=True)
        return [ids == runtime or _tie(pair, ids, runtime) for ids, runtime in rows]

    return experiment if definition.unknown_id is not None else None


@shown_by_reading("unigram_ties", "Of two splits with the same score, llama.cpp may take the other.", order=4)
def unigram_ties(pair: VocabPair) -> Reading | None:
    def experiment(cases: Sequence[Case], actual: Sequence[Ids]) -> list[bool]:
        return [
            _tie(pair, ids, runtime) for ids, runtime in zip(pair.reference.ids(cases), actual, strict=True)
        ]

    return experiment if pair.definition.kind == "unigram" else None


def _stretch_by_stretch(
    pair: VocabPair, encode_plain: Callable[[list[str]], list[Ids]], cases: Sequence[Case]
) -> list[Ids]:
    added = AddedTokens(pair.definition.added)
    return pair.reference.ids_by(lambda texts, parse: added.encode(texts, parse, encode_plain), cases)


def _as_sentencepiece(definition: Definition) -> Any:
    proto = ModelProto()
    piece = ModelProto.SentencePiece
    types = {token.id: piece.CONTROL for token in definition.added} | {definition.unknown_id: piece.UNKNOWN}
    for token, score in enumerate(definition.scores):
        text = definition.tokens[token]
        unique = text if definition.ids.get(text) == token else f"[PAD{token}]"
        proto.pieces.add(piece=unique, score=score, type=types.get(token, piece.NORMAL))
    proto.normalizer_spec.precompiled_charsmap = charsmap(definition)
    proto.normalizer_spec.add_dummy_prefix = definition.space_prefix != "never"
    proto.normalizer_spec.remove_extra_whitespaces = collapses_spaces(definition)
    return SentencePieceProcessor(model_proto=proto.SerializeToString())


def _tie(pair: VocabPair, one: Ids, other: Ids) -> bool:
    tokens, scores = pair.definition.tokens, pair.definition.scores
    if any(token >= len(tokens) for token in other):
        return False
    texts = {"".join(tokens[token] for token in ids) for ids in (one, other)}
    totals = [math.fsum(scores[token] for token in ids if token < len(scores)) for ids in (one, other)]
    # The two sides add the same scores in different precisions.
    return len(texts) == 1 and math.isclose(*totals, rel_tol=1e-6)

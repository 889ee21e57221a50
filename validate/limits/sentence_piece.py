"""Limits of vocabularies that mark a space with ▁."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from sentencepiece import SentencePieceProcessor
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from ...convert.vocab.encoding import collapses_spaces
from ...convert.vocab.entries import stands_for_spaces
from ...convert.vocab.metadata import charsmap
from ...core.tokenizer import Definition, Ids
from ...runtime.vocab import Case
from ...text.added import AddedTokens
from ...text.engines.sentence_piece import COLLAPSE_SPACES
from ...text.spelling import SPACE_MARK
from ..vocab.pair import VocabPair
from .definition import Reading, Rewrite, shown_by_reading, shown_by_rewrite


@shown_by_reading(
    "space_prefix",
    "llama.cpp puts a space before the text and after every added token; the source leaves some of them out.",
    order=3,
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
    if definition.kind != "unigram" or kinds - {"Precompiled", "Strip", "WhitespaceSplit"} != {"Metaspace"}:
        return None
    processor = cache(lambda: _as_sentencepiece(definition))

    def experiment(cases: Sequence[Case], actual: Sequence[Ids]) -> list[bool]:
        rows = zip(_stretch_by_stretch(pair, processor().encode, cases), actual, strict=True)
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
    proto, piece = ModelProto(), ModelProto.SentencePiece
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

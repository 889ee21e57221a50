"""Experiments that read a probe with the source's own vocabulary, under one rule of llama.cpp's.

The limit explains the probe if that gives the runtime's ids. Each function returns its limit and the
experiment, or None where source and file cannot run into that limit.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from sentencepiece import SentencePieceProcessor
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from ...convert.vocab.encoding import collapses_spaces
from ...convert.vocab.metadata import charsmap
from ...convert.vocab.pre_tokenizers import BY_NAME
from ...core.tokenizer import Definition, Ids
from ...formats import vocab as keys
from ...runtime.vocab import Case
from ...text.added import AddedTokens
from ...text.engines.fast import Step
from ...text.engines.sentence_piece import COLLAPSE_SPACES
from . import limits
from .limits import RuntimeLimit
from .new_unicode import NEW_CHARACTERS
from .rebuilt import steps_of, with_ascii_case
from .scene import Scene
from .truth import Encoder

# Given cases and the runtime's ids for them, says which of those ids the rule accounts for.
Experiment = Callable[[Sequence[Case], Sequence[Ids]], list[bool]]
Reading = tuple[RuntimeLimit, Experiment] | None


def _split_by(scene: Scene, steps: Sequence[Step], ignore_merges: bool) -> Experiment:
    truth, definition = scene.truth, scene.definition

    @cache
    def encoders() -> tuple[Encoder, Encoder]:
        build = truth.rebuilt.encoder
        return build(definition.splitters, definition.ignore_merges), build(
            with_ascii_case(steps), ignore_merges
        )

    def experiment(cases: Sequence[Case], actual: Sequence[Ids]) -> list[bool]:
        # The control: a class may do more to a text than its parts show, and that is not this limit.
        control, changed = (truth.ids_by(encoder, cases) for encoder in encoders())
        rows = zip(control, truth.ids(cases), changed, actual, strict=True)
        return [unchanged == expected and ids == runtime for unchanged, expected, ids, runtime in rows]

    return experiment


def _ascii_case(scene: Scene) -> Reading:
    definition = scene.definition
    if definition.kind != "byte_bpe" or with_ascii_case(definition.splitters) == list(definition.splitters):
        return None
    return limits.ASCII_CASE, _split_by(scene, definition.splitters, definition.ignore_merges)


def _inexact_regex(scene: Scene) -> Reading:
    pre = BY_NAME.get(scene.header.get(keys.PRE, "default"))
    if scene.definition.kind != "byte_bpe" or pre is None:
        return None
    split = _split_by(scene, steps_of(pre), pre.ignore_merges)

    def experiment(cases: Sequence[Case], actual: Sequence[Ids]) -> list[bool]:
        # On the newest digits the steps of the tokenizers library disagree among themselves. Such a probe
        # comes back here once those characters are out.
        results = zip(cases, split(cases, actual), strict=True)
        return [holds and not NEW_CHARACTERS.search(case.text) for case, holds in results]

    return limits.INEXACT_REGEX, experiment


def _stretch_by_stretch(
    scene: Scene, encode_plain: Callable[[list[str]], list[Ids]], cases: Sequence[Case]
) -> list[Ids]:
    added = AddedTokens(scene.definition.added)
    return scene.truth.ids_by(lambda texts, parse: added.encode(texts, parse, encode_plain), cases)


def _space_prefix(scene: Scene) -> Reading:
    tokenizer = scene.truth.tokenizer
    if scene.definition.kind != "spm_bpe" or scene.definition.space_prefix == "never":
        return None

    def with_space(texts: list[str]) -> list[Ids]:
        return tokenizer.encode_continuation([f" {text}" for text in texts], parse_special=False)

    def unspaced(ids: Ids) -> bytes:
        return b"".join(map(tokenizer.token_bytes, ids)).replace(b" ", b"")

    def experiment(cases: Sequence[Case], actual: Sequence[Ids]) -> list[bool]:
        rows = zip(_stretch_by_stretch(scene, with_space, cases), actual, scene.truth.ids(cases), strict=True)
        return [ids == runtime and unspaced(ids) == unspaced(expected) for ids, runtime, expected in rows]

    return limits.SPACE_PREFIX, experiment


def _sentencepiece(scene: Scene) -> Reading:
    definition = scene.definition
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
        rows = zip(_stretch_by_stretch(scene, processor().encode, cases), actual, strict=True)
        return [ids == runtime or _tie(scene, ids, runtime) for ids, runtime in rows]

    return (limits.SENTENCEPIECE, experiment) if definition.unknown_id is not None else None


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


def _tie(scene: Scene, one: Ids, other: Ids) -> bool:
    tokens, scores = scene.definition.tokens, scene.definition.scores
    if any(token >= len(tokens) for token in other):
        return False
    texts = {"".join(tokens[token] for token in ids) for ids in (one, other)}
    totals = [math.fsum(scores[token] for token in ids if token < len(scores)) for ids in (one, other)]
    # The two sides add the same scores in different precisions.
    return len(texts) == 1 and math.isclose(*totals, rel_tol=1e-6)


def _unigram_ties(scene: Scene) -> Reading:
    def experiment(cases: Sequence[Case], actual: Sequence[Ids]) -> list[bool]:
        return [
            _tie(scene, ids, runtime) for ids, runtime in zip(scene.truth.ids(cases), actual, strict=True)
        ]

    return (limits.UNIGRAM_TIES, experiment) if scene.definition.kind == "unigram" else None


READINGS = (_ascii_case, _inexact_regex, _space_prefix, _unigram_ties, _sentencepiece)

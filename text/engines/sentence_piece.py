"""tokenizer.model, run by SentencePiece on each stretch of text between added tokens."""

import base64
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from sentencepiece import SentencePieceProcessor
from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec

from ...core.errors import SourceError
from ...core.tokenizer import AddedToken, Definition, Ids
from ..added import AddedTokens
from ..spelling import SPACE_MARK, piece_bytes
from .engine import Framing, reading, token_list

Piece = ModelProto.SentencePiece
COLLAPSE_SPACES = {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " "}


class SentencePieceEngine:
    def __init__(self, data: bytes, name: str, added: Sequence[AddedToken] = ()) -> None:
        with reading(name):
            self._proto = ModelProto.FromString(data)
            self._processor = SentencePieceProcessor(model_proto=data)
            self.definition = _definition(self._proto, added, name)
        self._added = AddedTokens(self.definition.added)
        self.framing: Framing = ((), ())  # The file does not say. Only a class knows.

    def encode(self, texts: Sequence[str], parse_special: bool) -> list[Ids]:
        return self._added.encode(texts, parse_special, self._processor.encode)

    def encode_bare(self, texts: Sequence[str]) -> list[Ids]:
        # A model that trims white space would drop a leading space. Its own prefix stands for that one.
        trims = self._proto.normalizer_spec.remove_extra_whitespaces
        return [(self._processor if trims and text[:1] == " " else self._bare).encode(text) for text in texts]

    def decode(self, batch: Sequence[Sequence[int]]) -> list[str]:
        definition = self.definition
        prefix = b"" if definition.space_prefix == "never" else b" "
        joined = (b"".join(piece_bytes(definition, definition.tokens[i]) for i in ids) for ids in batch)
        return [data.removeprefix(prefix).decode(errors="replace") for data in joined]

    @cached_property
    def _bare(self) -> Any:
        proto = ModelProto()
        proto.CopyFrom(self._proto)
        proto.normalizer_spec.add_dummy_prefix = False
        return SentencePieceProcessor(model_proto=proto.SerializeToString())


def _definition(proto: Any, declared: Sequence[AddedToken], name: str) -> Definition:
    algorithm = proto.trainer_spec.model_type
    if algorithm not in (TrainerSpec.BPE, TrainerSpec.UNIGRAM):
        raise SourceError(
            f"{name} is a SentencePiece model of words or characters, which llama.cpp has no tokenizer for.",
            "Only its BPE and Unigram models can be converted.",
        )
    pieces = [(piece.piece, piece.score, piece.type) for piece in proto.pieces]
    added = {token.id: token for token in _own_tokens(pieces)}
    for token in declared:
        added[token.id] = replace(token, normalized=False, special=token.special or _is_markup(pieces, token))
    return Definition(
        kind="spm_bpe" if algorithm == TrainerSpec.BPE else "unigram",
        tokens=token_list([*((p[0], n) for n, p in enumerate(pieces)), *((t.text, t.id) for t in declared)]),
        scores=tuple([score for _, score, _ in pieces]),
        added=tuple(added[token_id] for token_id in sorted(added)),
        unused=frozenset(n for n, piece in enumerate(pieces) if piece[2] == Piece.UNUSED) - added.keys(),
        unknown_id=next(n for n, piece in enumerate(pieces) if piece[2] == Piece.UNKNOWN),
        normalizers=tuple(_normalizers(proto.normalizer_spec)),
        space_prefix="always" if proto.normalizer_spec.add_dummy_prefix else "never",
    )


def _is_markup(pieces: Sequence[tuple[str, float, int]], token: AddedToken) -> bool:
    return token.id < len(pieces) and pieces[token.id][2] == Piece.UNKNOWN


def _own_tokens(pieces: Sequence[tuple[str, float, int]]) -> Iterator[AddedToken]:
    for token_id, (text, _, kind) in enumerate(pieces):
        if kind in (Piece.CONTROL, Piece.UNKNOWN):
            yield AddedToken(token_id, text, special=True)
        elif kind == Piece.USER_DEFINED and SPACE_MARK not in text:
            yield AddedToken(token_id, text)


def _normalizers(spec: Any) -> Iterator[Mapping[str, Any]]:
    if spec.precompiled_charsmap:
        charsmap = base64.b64encode(spec.precompiled_charsmap).decode()
        yield {"type": "Precompiled", "precompiled_charsmap": charsmap}
    if spec.remove_extra_whitespaces:
        yield COLLAPSE_SPACES

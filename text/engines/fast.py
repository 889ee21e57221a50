"""tokenizer.json, run by the tokenizers library exactly as it is written."""

import json
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal

import tokenizers

from ...core.documents import parse_json
from ...core.errors import SourceError
from ...core.tokenizer import AddedToken, Definition, Ids, Kind
from ..settings import TOKEN_FLAGS, Settings, added_token
from ..spelling import SPACE_MARK
from .engine import framing_of, reading, token_list
from .regex_trial import try_regexes

Step = Mapping[str, Any]


class FastEngine:
    def __init__(self, text: str, name: str, settings: Settings | None = None) -> None:
        """With `settings`, the tokens that only those files add are added, as transformers would."""
        document = parse_json(text, name)
        self._name = name
        self._lock = threading.Lock()
        with reading(name):
            self._backend = tokenizers.Tokenizer.from_str(text)
            self._backend.no_truncation()
            self._backend.no_padding()
            if getattr(self._backend.model, "dropout", None):
                self._backend.model.dropout = None
            if settings:
                _add_missing_tokens(self._backend, settings)
            self.definition = _definition(self._backend, document["model"], name)
            try_regexes((*self.definition.normalizers, *self.definition.splitters), name)
            self.framing = framing_of(self._backend.encode("").ids, self._backend.encode("a").ids)

    def encode(self, texts: Sequence[str], parse_special: bool) -> list[Ids]:
        with self._lock:
            self._backend.encode_special_tokens = not parse_special
            return self._encode_with(self._backend, texts)

    def encode_bare(self, texts: Sequence[str]) -> list[Ids]:
        return self._encode_with(self._bare, texts)

    def decode(self, batch: Sequence[Sequence[int]]) -> list[str]:
        texts: list[str] = self._backend.decode_batch(batch, skip_special_tokens=False)
        return texts

    def _encode_with(self, backend: Any, texts: Sequence[str]) -> list[Ids]:
        with reading(self._name):
            return [row.ids for row in backend.encode_batch_fast(list(texts), add_special_tokens=False)]

    @cached_property
    def _bare(self) -> Any:
        no_prefix: dict[str, Step] = {
            "Metaspace": {"prepend_scheme": "never"},
            "ByteLevel": {"add_prefix_space": False},
        }
        return assemble(
            self._backend.model,
            [step for step in self.definition.normalizers if step["type"] != "Prepend"],
            [{**step, **no_prefix.get(step["type"], {})} for step in self.definition.splitters],
        )


def assemble(model: Any, normalizers: Sequence[Step], splitters: Sequence[Step]) -> Any:
    """A `tokenizers.Tokenizer` that shares the model, with these steps and no added tokens."""
    # The library builds steps from their notation only as part of a whole tokenizer.
    shell = {
        "normalizer": {"type": "Sequence", "normalizers": list(normalizers)},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": list(splitters)},
        "model": {"type": "BPE", "vocab": {}, "merges": []},
    }
    backend = tokenizers.Tokenizer.from_str(json.dumps(shell))
    backend.model = model
    return backend


def normalizer_of(definition: Definition) -> Callable[[str], str]:
    normalize: Callable[[str], str] = assemble(
        tokenizers.models.BPE(), definition.normalizers, ()
    ).normalizer.normalize_str
    return normalize


def library_token(token: AddedToken) -> Any:
    return tokenizers.AddedToken(token.text, **{flag: getattr(token, flag) for flag in TOKEN_FLAGS})


def _added(backend: Any) -> tuple[AddedToken, ...]:
    decoder = backend.get_added_tokens_decoder()
    return tuple(added_token(token_id, decoder[token_id].__getstate__()) for token_id in sorted(decoder))


def _add_missing_tokens(backend: Any, settings: Settings) -> None:
    known = {token.text for token in _added(backend)}
    # A declared token whose id tokenizer.json gives to another is a leftover from before an edit.
    fresh = [
        token
        for token in settings.declared
        if token.text not in known and backend.id_to_token(token.id) in (None, token.text)
    ]
    backend.add_tokens([library_token(token) for token in fresh])
    added = {token.text: token for token in _added(backend)}
    markup = [added.get(text, AddedToken(0, text)) for text in settings.markup]
    backend.add_tokens([library_token(replace(token, special=True)) for token in markup if not token.special])


def _steps(component: Any) -> tuple[Step, ...]:
    def flatten(step: Step) -> Iterator[Step]:
        if step["type"] != "Sequence":
            yield step
        for inner in (*step.get("normalizers", ()), *step.get("pretokenizers", ())):
            yield from flatten(inner)

    if component is None:
        return ()
    return tuple(flatten(json.loads(component.__getstate__())))


def _definition(backend: Any, model: Mapping[str, Any], name: str) -> Definition:
    normalizers = _steps(backend.normalizer)
    splitters = _steps(backend.pre_tokenizer)
    added = _added(backend)
    kind = _kind(backend.model, (*normalizers, *splitters), name)
    vocab = model["vocab"]
    pairs = [(entry[0], n) for n, entry in enumerate(vocab)] if kind == "unigram" else vocab.items()
    unknown = model.get("unk_token")
    return Definition(
        kind=kind,
        tokens=token_list([*pairs, *((token.text, token.id) for token in added)]),
        merges=tuple([m if isinstance(m, str) else " ".join(m) for m in model.get("merges", ())]),
        scores=tuple([entry[1] for entry in vocab]) if kind == "unigram" else (),
        added=added,
        unknown_id=backend.token_to_id(unknown) if unknown else model.get("unk_id"),
        normalizers=normalizers,
        splitters=splitters,
        space_prefix=_space_prefix((*normalizers, *splitters)),
        ignore_merges=bool(model.get("ignore_merges")),
        subword_prefix=model.get("continuing_subword_prefix") or "",
        longest_word=model.get("max_input_chars_per_word"),
    )


def _kind(model: Any, steps: Sequence[Step], name: str) -> Kind:
    algorithm = type(model).__name__
    if algorithm in ("Unigram", "WordPiece"):
        return "unigram" if algorithm == "Unigram" else "wordpiece"
    if algorithm == "BPE" and not (model.continuing_subword_prefix or model.end_of_word_suffix):
        if any(step["type"] == "ByteLevel" for step in steps):
            return "byte_bpe"
        if model.byte_fallback or any(SPACE_MARK in step.values() for step in steps):
            return "spm_bpe"
    raise SourceError(
        f"{name} holds a kind of {algorithm} model that llama.cpp has no tokenizer for.",
        "Byte-level BPE, SentencePiece BPE, Unigram and WordPiece can be converted.",
    )


def _space_prefix(steps: Sequence[Step]) -> Literal["never", "first", "always"]:
    for step in steps:
        if (
            step["type"] == "Prepend"
            or step.get("add_prefix_space")
            or step.get("prepend_scheme") == "always"
        ):
            return "always"
        if step.get("prepend_scheme") == "first":
            return "first"
    return "never"

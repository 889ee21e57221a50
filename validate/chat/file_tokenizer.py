"""A GGUF file as a `Tokenizer`: ids from libllama, and templates and roles from the header."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from ...core.child import ChildFailed
from ...core.errors import SourceError
from ...core.files import scratch_folder, write_file
from ...core.tokenizer import AddedToken, Definition, Ids, Kind, Tokenizer
from ...formats import vocab as keys
from ...formats.header import Header, encode_header
from ...recipes.chat_tables import ChatTable
from ...runtime.vocab import CONTROL, UNKNOWN, USER_DEFINED, Case, KeepsCrashing, LoadedVocab, VocabRuntime
from ...text.chat.embedded import GIVEN_TOKENS, embedded_templates
from ...text.chat.roles import REASONING_KEY, Roles, roles_of
from ...text.engines.engine import framing_of
from ...text.infill import MARKER_SLOTS, ORDER_KEY, Infill
from ...text.reference import Reference
from ...text.spelling import SPACE_MARK
from ...text.templates import DEFAULT

KINDS: dict[str, Kind] = {"t5": "unigram", "bert": "wordpiece"}
# A private character, which joins no other: text that follows it gets no implicit space.
SENTINEL = "\U0010fffd"


class LoadedFile:
    """An `Engine` over the vocabulary that `runtime` holds. A text that crashes libllama is `ChildFailed`."""

    def __init__(self, runtime: VocabRuntime, path: Path, header: Header, loaded: LoadedVocab) -> None:
        self.runtime, self.path, self.header, self.loaded = runtime, path, header, loaded
        empty, sample, words = self._tokenize([Case("", True), Case("a", True), Case("a b")])
        self.framing = framing_of(empty, sample)
        tokens = tuple(_printable(token) for token in header.get(keys.TOKENS))
        marks = [SPACE_MARK in tokens[token] for token in words]
        self.definition = Definition(
            KINDS.get(header.get(keys.MODEL), "spm_bpe" if any(marks) else "byte_bpe"),
            tokens,
            added=tuple(
                AddedToken(token, tokens[token], special=not bits & USER_DEFINED)
                for token, bits in loaded.attributes.items()
                if bits & (CONTROL | UNKNOWN | USER_DEFINED)
            ),
            space_prefix="always" if any(marks[:1]) else "never",
        )

    @cached_property
    def tokenizer(self) -> Reference:
        ids, tokens = self.loaded.special_ids, self.definition.tokens
        given = {name: ids.get(name.removesuffix("_token"), len(tokens)) for name in GIVEN_TOKENS}
        spelled = {name: tokens[token] if token < len(tokens) else "" for name, token in given.items()}
        return Reference(
            self, "libllama", (), spelled, ids, self.framing, embedded_templates(self.header), None
        )

    @cached_property
    def infill(self) -> Infill | None:
        ids = self.loaded.special_ids
        if not MARKER_SLOTS.keys() <= ids.keys():
            return None
        order = self.header.get(ORDER_KEY)
        slots = {slot: token for slot, token in ids.items() if slot.startswith("fim_")}
        return Infill(slots, None, "suffix-first" if order == "suffix-first" else "prefix-first")

    def roles(self) -> Roles:
        tags = self.header.get(REASONING_KEY)
        named = isinstance(tags, tuple) and len(tags) == 2 and all(isinstance(t, str) and t for t in tags)
        stops = dict.fromkeys(sorted(self.loaded.stop_ids), "libllama stops on it")
        return roles_of(self.tokenizer, stops, ChatTable(reasoning_tags=tags if named else None), self.infill)

    def without_framing(self, text: str) -> str:
        """llama.cpp takes the tokens that its tokenizer will add off a rendered chat."""
        bos, eos = (self.tokenizer.special_tokens[name] for name in GIVEN_TOKENS)
        before, after = self.framing
        return text.removeprefix(bos if before else "").removesuffix(eos if after else "")

    def encode_chats(self, texts: Sequence[str]) -> list[Ids]:
        """Rendered chats, as llama-server tokenizes them."""
        return self._tokenize([Case(self.without_framing(text), add_special=True) for text in texts])

    def encode(self, texts: Sequence[str], parse_special: bool) -> list[Ids]:
        return self._tokenize([Case(text, parse_special=parse_special) for text in texts])

    def encode_bare(self, texts: Sequence[str]) -> list[Ids]:
        start, *rows = self.encode([SENTINEL + text for text in ("", *texts)], parse_special=False)
        return [ids[len(start) :] for ids in rows]

    def decode(self, batch: Sequence[Sequence[int]]) -> list[str]:
        return self.runtime.detokenize(batch)

    def _tokenize(self, cases: Sequence[Case]) -> list[Ids]:
        with suppress(KeepsCrashing):
            rows = [ids for ids in self.runtime.tokenize(cases) if ids is not None]
            if len(rows) == len(cases):
                return rows
        self.runtime.load(self.path)  # The runtime gives up after a few crashes, and other texts are to come.
        raise ChildFailed("llama.cpp crashes on the text.")


@contextmanager
def header_tokenizer(header: Header, threads: int, template: str | None) -> Iterator[Tokenizer]:
    """Needs none of the file's tensors. `template` replaces all of the header's."""
    if not header.get(keys.TOKENS):
        raise SourceError("The GGUF file has no vocabulary.", "Name its checkpoint with --checkpoint.")
    with scratch_folder() as folder, VocabRuntime(threads) as runtime:
        path = folder / "vocabulary.gguf"
        metadata = {key: value for key, value in header.metadata.items() if not key.startswith("split.")}
        write_file(path, encode_header(Header(metadata)))
        tokenizer = LoadedFile(runtime, path, header, runtime.load(path)).tokenizer
        yield replace(tokenizer, templates={DEFAULT: template}) if template else tokenizer


def _printable(token: str) -> str:
    if token.isascii():
        return token
    return token.encode(errors="surrogateescape").decode(errors="replace")

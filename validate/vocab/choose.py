"""Choosing the header keys of a vocabulary, and saying what was chosen."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from ...convert.vocab.encoding import LSTRIP_IN_PRE, Encoding, lacks_bytes
from ...convert.vocab.entries import visible_tokens, vocab_entries
from ...convert.vocab.metadata import vocab_metadata
from ...convert.vocab.size import PLACEHOLDER, fit_size, list_tokens, tokens_in_use
from ...core.cache import remembered
from ...core.errors import SourceError
from ...core.events import step
from ...core.source import SourceFiles
from ...core.tokenizer import Definition
from ...formats import vocab as keys
from ...formats.header import Header
from ...formats.header_reader import MAX_ARRAY_ITEMS
from ...formats.vocab import VocabChoice
from .pair import VocabSource
from .remembered import vocabulary_key
from .search import best_candidate

# Room for a character map, and for settings that differ by layer.
OTHER_ARRAY_ITEMS = 400_000


def choose_vocab(
    source: VocabSource,
    *,
    name: str,
    architecture: str,
    rows: int | None,
    vocab_only: bool,
    files: SourceFiles | None = None,
) -> VocabChoice:
    """The best encoding found, even if it has faults: the gate reports those.

    With the source's `files`, a choice without faults is kept for the models that share this vocabulary.
    """
    tokenizer, table, roles = source.tokenizer, source.table, source.roles
    size, size_notes = fit_size(tokenizer, table, roles, rows, vocab_only)
    _require_room(tokenizer.definition, size)
    with step("Choosing the vocabulary's encoding"):
        entries = vocab_entries(tokenizer, table, roles, size)

        def search() -> dict[str, Any]:
            best = best_candidate(source, entries, architecture)
            return {"encoding": asdict(best.encoding), "exact": best.exact, "passed": best.passed}

        if files:
            inputs = ["encoding", vocabulary_key(files, source, architecture, size)]
            found = remembered(inputs, search, keep_if=lambda found: found["passed"])
        else:
            found = search()
        encoding = Encoding(**found["encoding"])
        exact = found["exact"]
        metadata = vocab_metadata(tokenizer, entries, encoding, roles, name)
    notes = (*size_notes, *_disclosures(source, exact, Header(metadata), name), *_hidden_tokens(source, size))
    return VocabChoice(metadata, notes)


def _require_room(definition: Definition, size: int) -> None:
    """Each token has a text and a type, and either a score or its share of the merges."""
    scores = size if definition.kind in ("spm_bpe", "unigram") else 0
    items = 2 * size + scores + len(definition.merges)
    if items > MAX_ARRAY_ITEMS - OTHER_ARRAY_ITEMS:
        raise SourceError(
            f"The tokenizer's {size:,} tokens and {len(definition.merges):,} merges need {items:,} array "
            "items "
            f"in a header, and the cap is {MAX_ARRAY_ITEMS - OTHER_ARRAY_ITEMS:,}.",
            "Check vocab_size in config.json. If it is right, ggufpress cannot convert this model.",
        )


def _disclosures(source: VocabSource, exact: bool, header: Header, name: str) -> Iterator[str]:
    pre = header.get(keys.PRE)
    definition = source.tokenizer.definition
    if source.table.pre:
        caution = (
            " Older versions of llama.cpp give wrong ids for it." if definition.kind == "spm_bpe" else ""
        )
        yield f"The pre-tokenizer is {pre}, as the recipe asks.{caution}"
    elif definition.kind == "byte_bpe":
        if exact:
            yield f"Of llama.cpp's pre-tokenizers, the file uses {pre}, which splits text as the source does."
        else:
            yield (
                f"No pre-tokenizer of llama.cpp splits text exactly as the source does. {pre} is the nearest."
            )
    if pre == LSTRIP_IN_PRE:
        yield f"pre is {pre}, which makes llama.cpp strip white space before <mask>, as the source does."
    written = header.get(keys.NAME)
    if written != name:
        yield (
            f"general.name is {written!r} and not {name!r}: words in the name decide whether llama.cpp "
            "strips white space beside special tokens."
        )
    if lacks_bytes(definition) and not source.table.pre:
        yield (
            "The vocabulary has no byte tokens, so it is written as BPE. "
            "Older versions of llama.cpp give wrong ids for that."
        )


def _hidden_tokens(source: VocabSource, size: int) -> Iterator[str]:
    tokenizer = source.tokenizer
    known = tokens_in_use(tokenizer, source.roles) | visible_tokens(
        tokenizer.definition, source.table, source.roles
    )
    hidden = [
        token.id
        for token in tokenizer.added_tokens
        if token.special and token.id < size and not PLACEHOLDER.fullmatch(token.text)
        and token.id not in known and token.id not in tokenizer.special_ids.values()
    ]  # fmt: skip
    if hidden:
        yield (
            "These special tokens are never printed, and no template uses them: "
            f"{list_tokens(tokenizer, hidden)}. To print one, list it as tokenizer.visible in the recipe."
        )

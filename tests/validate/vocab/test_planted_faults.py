"""The gate catches each kind of fault planted in a good file, and a repair takes it out again."""

from contextlib import ExitStack
from functools import cache

import pytest
from gguf.constants import TokenType
from tokenizers import AddedToken, normalizers

from ggufpress.core.errors import SourceError
from ggufpress.formats.header import Value, flag, string, u32
from ggufpress.formats.vocab import (
    CHARSMAP,
    MERGES,
    NAME,
    PRE,
    PREFIX,
    SCORES,
    TEMPLATE,
    TOKENS,
    TYPES,
    id_key,
)
from ggufpress.text.spelling import spell_bytes
from support import trained
from support.parts import MINILM, hub_folder
from support.vocabs import failures, open_vocab


def qwen_like(folder):
    source = trained.byte_bpe(size=2000)
    source.normalizer = normalizers.NFC()
    source.add_tokens(["<think>"])
    named = {"bos_token": "<|endoftext|>", "eos_token": "<|im_end|>"}
    return trained.save(source, folder, chat_template=trained.CHATML, **named)


def phi_like(folder):
    source = trained.sentencepiece_as_json(trained.sentencepiece_model())
    stripping = [AddedToken(text, rstrip=True, normalized=False) for text in ("</s>", "<|user|>")]
    source.add_special_tokens([*stripping, AddedToken("<|endoftext|>", normalized=False)])
    return trained.save(source, folder, add_bos_token=True, bos_token="<s>")


SOURCES = {
    "bpe": qwen_like,
    "spm": phi_like,
    "wordpiece": lambda _: hub_folder(MINILM, weights=False),
    "unigram": lambda _: hub_folder("google-t5/t5-small", weights=False),
}


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    """Gives a source's open vocabulary and the metadata of its good file."""
    with ExitStack() as stack:

        @cache
        def made(kind):
            scratch = tmp_path_factory.mktemp(kind)
            vocab = stack.enter_context(open_vocab(SOURCES[kind](scratch), scratch))
            return vocab, vocab.choose(rows=len(vocab.tokenizer.definition.tokens) + 4).metadata

        yield made


def setting(key, value):
    return lambda metadata: {**metadata, key: value}


def without(key):
    return lambda metadata: {name: value for name, value in metadata.items() if name != key}


def flipped(name):
    return lambda metadata: {**metadata, PREFIX + name: flag(not metadata[PREFIX + name].data)}


def edited(key, edit):
    """`edit` changes the key's list in place. It also gets the list of tokens."""

    def plant(metadata):
        items = list(metadata[key].data)
        edit(items, metadata[TOKENS].data)
        return {**metadata, key: Value(metadata[key].kind, tuple(items))}

    return plant


def entry(key, token, value):
    return edited(key, lambda items, tokens: items.__setitem__(tokens.index(token), value))


def swapped(key, one, other):
    def swap(items, _):
        a, b = (place if isinstance(place, int) else items.index(place) for place in (one, other))
        items[a], items[b] = items[b], items[a]

    return edited(key, swap)


def cut_short(metadata):
    return {
        **metadata,
        **{key: Value(metadata[key].kind, metadata[key].data[:-5]) for key in (TOKENS, TYPES)},
    }


IDS, TRIP, ENTRIES = "token_ids", "round_trip", "vocab_entries"
ACUTE = spell_bytes("\u0301".encode())

# name: (source, fault, a check that must fail, the worst effect)
FAULTS = {
    "another pre": ("bpe", setting(PRE, string("gpt-2")), IDS, "text"),
    "no pre": ("bpe", without(PRE), IDS, "text"),
    "BOS added": ("bpe", flipped("add_bos_token"), IDS, "text"),
    "EOS added": ("bpe", flipped("add_eos_token"), IDS, "text"),
    "a turn marker typed NORMAL": ("bpe", entry(TYPES, "<|im_start|>", TokenType.NORMAL), IDS, "chat"),
    "a marker that its spelling rescues": (
        "bpe",
        entry(TYPES, "<|im_end|>", TokenType.NORMAL),
        ENTRIES,
        "chat",
    ),
    "a tag hidden": ("bpe", entry(TYPES, "<think>", TokenType.CONTROL), ENTRIES, "rare"),
    "a late merge removed": ("bpe", edited(MERGES, lambda merges, _: merges.pop(-3)), ENTRIES, "text"),
    "merges out of order": ("bpe", swapped(MERGES, -1, -40), ENTRIES, "text"),
    "padding that matches text": ("bpe", entry(TYPES, "[PAD2005]", TokenType.USER_DEFINED), ENTRIES, "rare"),
    "the last token lost": ("bpe", cut_short, ENTRIES, "rare"),
    "another EOS id": ("bpe", setting(id_key("eos"), u32(11)), ENTRIES, "rare"),
    "spaces cleaned": ("bpe", flipped("clean_spaces"), TRIP, "rare"),
    "a false regex for other runtimes": (
        "bpe",
        setting("ggufpress.tokenizer.regexes", string(["."])),
        ENTRIES,
        "rare",
    ),
    "a word in the name that stops the load": ("bpe", setting(NAME, string("Delphi3")), IDS, "chat"),
    # These reach only texts with a character that a limit also covers.
    "a pre that differs on marks alone": ("bpe", setting(PRE, string("qwen35")), IDS, "text"),
    "the merge of an accent removed": (
        "bpe",
        edited(MERGES, lambda m, _: m.remove(" ".join(ACUTE))),
        ENTRIES,
        "text",
    ),
    "Hangul letters swapped": ("wordpiece", swapped(TOKENS, "ᅡ", "ᅥ"), ENTRIES, "text"),
    "the word for rstrip gone": ("spm", setting(NAME, string("model")), IDS, "rare"),
    "no space prefix": ("spm", flipped("add_space_prefix"), IDS, "text"),
    "another BOS id": ("spm", setting(id_key("bos"), u32(2)), IDS, "text"),
    "a score changed": (
        "spm",
        edited(SCORES, lambda scores, _: scores.__setitem__(900, 5.0)),
        ENTRIES,
        "text",
    ),
    "a byte typed NORMAL": ("spm", entry(TYPES, "<0x0D>", TokenType.NORMAL), TRIP, "rare"),
    "a byte gone, which crashes": ("spm", entry(TOKENS, "<0xF0>", "<0xF0>x"), IDS, "chat"),
    "case kept": ("wordpiece", flipped("normalizer.lowercase"), IDS, "text"),
    "accents kept": ("wordpiece", flipped("normalizer.strip_accents"), IDS, "text"),
    "no character map": ("unigram", without(CHARSMAP), IDS, "text"),
    "another unknown id": ("unigram", setting(id_key("unk"), u32(1)), IDS, "text"),
}
BY_SOURCE = sorted(FAULTS, key=lambda name: FAULTS[name][0])


@pytest.mark.parametrize("name", BY_SOURCE)
def test_the_fault_is_caught(good, name):
    kind, plant, check, effect = FAULTS[name]
    vocab, metadata = good(kind)
    failed = failures(vocab.check(plant(metadata)))
    assert check in failed
    assert min((c.effect for c in failed.values()), key=["chat", "text", "rare"].index) == effect
    assert failed[check].repairable == (plant is not cut_short)


@pytest.mark.parametrize("kind", SOURCES)
def test_the_good_file_passes_even_without_our_own_keys(good, kind):
    vocab, metadata = good(kind)
    checks = vocab.check({key: value for key, value in metadata.items() if not key.startswith("ggufpress.")})
    assert not failures(checks) and checks[IDS].figures["probes"] > 3000


def test_a_failure_shows_the_shortest_text_with_both_sides_and_the_cause(good):
    vocab, metadata = good("bpe")
    check = vocab.check(FAULTS["a turn marker typed NORMAL"][1](metadata))[IDS]
    (example,) = check.examples
    assert (example.text, example.source_ids) == ("<|im_start|>", (2001,))
    assert "".join(example.runtime_pieces) == "<|im_start|>" and len(example.runtime_ids) > 1
    assert "'<|im_start|>' (2001)" in example.cause


def test_a_file_that_does_not_load_is_a_finding_with_the_reason_and_no_path(good):
    vocab, metadata = good("bpe")
    for plant, reason in (
        (setting(PRE, string("made-up")), "made-up"),
        (entry(TOKENS, "a", "b"), "llama-vocab.cpp"),
    ):
        checks = vocab.check(plant(metadata))
        assert (checks[IDS].status, checks[TRIP].status) == ("failed", "not_run")
        assert reason in checks[IDS].summary and "/" not in checks[IDS].summary


def test_a_repair_changes_only_what_is_at_fault_and_then_nothing(good):
    vocab, metadata = good("bpe")
    # Another writer's file: a right pre under another name, a key of its own, and none of the optional ones.
    theirs = {"their.key": u32(7), **metadata, PRE: string("hunyuan")}
    theirs = {
        k: v for k, v in theirs.items() if not k.startswith("ggufpress.") and k != PREFIX + "add_sep_token"
    }
    broken = setting(TEMPLATE, string("stale"))(theirs)
    for name in ("BOS added", "a turn marker typed NORMAL", "a late merge removed"):
        broken = FAULTS[name][1](broken)
    repaired = vocab.repair(broken)
    assert list(repaired.items())[1:] == list(theirs.items())
    assert vocab.repair(repaired) == repaired


def test_a_repair_restores_a_missing_pre_and_the_word_in_a_name(good):
    vocab, metadata = good("bpe")
    assert vocab.repair(without(PRE)(metadata))[PRE].data == "qwen2"
    vocab, metadata = good("spm")
    repaired = vocab.repair(setting(NAME, string("Tuned"))(metadata))
    assert repaired[NAME].data == "Tuned (phi-3 tokenizer)"


def test_a_repair_refuses_another_vocabulary(good):
    vocab, metadata = good("bpe")
    for other in (edited(TOKENS, lambda tokens, _: tokens.reverse())(metadata), cut_short(metadata)):
        with pytest.raises(SourceError, match="not made for this source"):
            vocab.repair(other)

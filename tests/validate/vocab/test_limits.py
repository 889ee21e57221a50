"""The catalogue of limits: each is proved on the probe that it excuses, and no other."""

import re
from dataclasses import replace

import regex

from ggufpress.convert.vocab.encoding import Encoding
from ggufpress.convert.vocab.entries import vocab_entries
from ggufpress.convert.vocab.metadata import vocab_metadata
from ggufpress.convert.vocab.pre_tokenizers import BY_NAME
from ggufpress.formats.header_reader import read_header
from ggufpress.formats.vocab import MERGES
from ggufpress.runtime.vocab import Case, VocabRuntime
from ggufpress.text.samples import hard_texts
from ggufpress.validate.limits.catalogue import CATALOGUE
from ggufpress.validate.vocab.examples import shrink
from ggufpress.validate.vocab.judge import Judge
from ggufpress.validate.vocab.new_unicode import NEW_CHARACTERS
from ggufpress.validate.vocab.probes import ProbeOptions, probe_texts
from ggufpress.validate.vocab.reference_ids import reference_ids
from support import trained
from support.parts import GPT2, MINILM, ROOT, SMOLLM2, hub_folder, llama_cpp_tree
from support.vocabs import open_vocab


def verdicts(folder, scratch, encoding, texts, plant=dict):
    """For each text, None if both sides agree, else the names of the limits that explain it."""
    with open_vocab(folder, scratch) as vocab:
        tokenizer, table, roles = vocab.tokenizer, vocab.table, vocab.roles
        entries = vocab_entries(tokenizer, table, roles, len(tokenizer.definition.tokens))
        path = vocab.write(plant(vocab_metadata(tokenizer, entries, encoding, roles, "model")))
        with VocabRuntime() as runtime:
            judge = Judge(runtime, path, read_header(path), vocab.source)
            found = judge.explain([Case(text) for text in texts])
    return [[limit.name for limit in found[Case(text)]] if Case(text) in found else None for text in texts]


def test_a_probe_is_not_excused_for_merely_holding_a_new_character(tmp_path):
    def without_merge(metadata):
        merges = tuple(merge for merge in metadata[MERGES].data if merge != "Ġt he")
        return {**metadata, MERGES: replace(metadata[MERGES], data=merges)}

    texts = ["\U00016105's", "\U00016105's the", "\U00016105 a"]
    found = verdicts(hub_folder(GPT2, weights=False), tmp_path, Encoding("gpt-2"), texts, without_merge)
    assert found == [["new_unicode"], [], None]


def test_bytes_without_a_token_and_the_newest_digits(tmp_path):
    texts = ["(\x04)", "()", "\U00011de9's"]
    found = verdicts(hub_folder(SMOLLM2, weights=False), tmp_path, Encoding("smollm"), texts)
    assert found == [["missing_bytes"], None, ["new_unicode"]]


def test_wordpiece(tmp_path):
    encoding = Encoding(lowercase=True, strip_accents=True)
    found = verdicts(
        hub_folder(MINILM, weights=False), tmp_path, encoding, ["안녕", "भारत", "a" * 101, "a\vb", "Été"]
    )
    assert found == [["wordpiece_marks"], ["wordpiece_marks"], ["long_words"], ["wordpiece_characters"], None]


def test_unigram(tmp_path):
    encoding = Encoding(add_space_prefix=True, remove_extra_whitespaces=True)
    texts = ["u\u030c\u0311\u0328", "a" + "_" * 12, "a <extra_id_0>🥲"]
    found = verdicts(hub_folder("google-t5/t5-small", weights=False), tmp_path, encoding, texts)
    assert found == [["sentencepiece"], ["unigram_ties"], None]


def test_a_crash_on_a_long_run_is_survived_and_explained(tmp_path):
    folder = trained.save(trained.byte_bpe(BY_NAME["gpt-4o"].patterns, size=300), tmp_path)
    assert verdicts(folder, tmp_path, Encoding("gpt-4o"), ["a" * 200_000, "fine"]) == [["long_runs"], None]


def test_the_new_characters_are_those_that_llama_cpp_has_no_class_for():
    source = (
        (llama_cpp_tree() / "src" / "unicode-data.cpp").read_text().partition("unicode_set_whitespace")[0]
    )
    rows = [
        (int(start, 16), int(flags, 16)) for start, flags in re.findall(r"\{0x(\w{6}), 0x(\w{4})\}", source)
    ]
    unknown, known = [], []
    for (start, flags), (end, _) in zip(rows, rows[1:], strict=False):  # noqa: RUF007
        (unknown if flags == 1 else known).extend(map(chr, range(start, end)))
    assert not NEW_CHARACTERS.search("".join(known))
    assert not regex.search(r"\P{Cn}", NEW_CHARACTERS.sub("", "".join(unknown)))


def test_the_docs_list_every_limit():
    page = "".join((ROOT / "docs/reference" / name).read_text() for name in ("runtime-limits.md", "chat.md"))
    assert [limit.name for limit in CATALOGUE if f"`{limit.name}`" not in page] == []


def test_shrinking_finds_the_shortest_text():
    case = Case("a long text; " * 400 + "with <one> fault" + ", and more" * 300, add_special=True)
    assert shrink(case, lambda cases: (c for c in cases if "<one>" in c.text)) == Case(
        "<one>", add_special=True
    )


def test_probes_follow_the_seed_and_deep_ones_cover_everything(tmp_path):
    assert len(hard_texts(0)) > 3000 and len(set(hard_texts(0)) - set(hard_texts(1))) > 2000
    with open_vocab(trained.save(trained.byte_bpe(size=400), tmp_path), tmp_path) as vocab:
        texts = probe_texts(reference_ids(vocab.tokenizer), ProbeOptions(deep=True, corpus=("my own text",)))
        words = [vocab.tokenizer.token_bytes(token).decode(errors="ignore") for token in range(403)]
    joined = "".join(texts)
    assert "my own text" in texts and len(set(joined)) == 0x110000 - 0x800
    assert all(f"{word}\n" in joined for word in words)

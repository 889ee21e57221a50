"""The table of pre-tokenizers against llama.cpp itself."""

import re

import pytest

from ggufpress.convert.vocab.encoding import Encoding, name_for
from ggufpress.convert.vocab.entries import vocab_entries
from ggufpress.convert.vocab.metadata import vocab_metadata
from ggufpress.convert.vocab.pre_tokenizers import BY_NAME
from ggufpress.runtime.vocab import Case, VocabRuntime
from ggufpress.text.samples import hard_texts, natural_texts
from ggufpress.validate.vocab.rebuilt import RebuiltBpe, steps_of, with_ascii_case
from support import trained
from support.parts import llama_cpp_tree
from support.vocabs import open_vocab

# These do not work on byte-level text, or change the text first.
NOT_LISTED = {
    "gemma4", "granite-embed-multi-311m", "mmbert", "sarvam-moe", "domyn-small", "whitespace", "soprano",
    "nemotron-3.5-embed",
}  # fmt: skip

# llama.cpp's own code for these strays from the patterns that it stands for.
HAND_WRITTEN = {"kimi-k2", "afmoe", "tiny_aya", "cohere2moe", "superbpe"}


def test_the_table_has_every_name_that_llama_cpp_knows():
    source = (llama_cpp_tree() / "src" / "llama-vocab.cpp").read_text()
    assert set(re.findall(r'tokenizer_pre == "([^"]+)"', source)) == BY_NAME.keys() | NOT_LISTED


def test_each_name_splits_in_libllama_as_its_patterns_do(tmp_path):
    # Trained on whole lines, this vocabulary has merges across every boundary that a pattern could draw.
    source = trained.byte_bpe([r"[^\n]*\n*"], size=2500, specials=())
    ordinary = [text[:1500] for text in natural_texts().values()]
    cases = [
        Case(text)
        for text in (*ordinary, "".join(t for t in hard_texts(0)[::6] if t.isascii() and len(t) < 60))
    ]
    with open_vocab(trained.save(source, tmp_path), tmp_path) as vocab, VocabRuntime() as runtime:
        rebuilt = RebuiltBpe(vocab.tokenizer.definition)
        entries = vocab_entries(vocab.tokenizer, vocab.table, vocab.roles, 2500)
        strays = set()
        for name, pre in BY_NAME.items():
            runtime.load(
                vocab.write(vocab_metadata(vocab.tokenizer, entries, Encoding(name), vocab.roles, ""))
            )
            encode = rebuilt.encoder(with_ascii_case(steps_of(pre)), pre.ignore_merges)
            if runtime.tokenize(cases) != encode([case.text for case in cases], True):
                strays.add(name)
    assert strays <= HAND_WRITTEN


@pytest.mark.parametrize(
    ("name", "strip", "written"),
    [
        ("Phi-3-mini", "phi-3", "Phi-3-mini"),
        ("my-PHI3-tune", "phi-3", "my-PHI3-tune"),
        ("Tuned", "phi-3", "Tuned (phi-3 tokenizer)"),
        ("Delphi3-Llama", "", "Delphi 3-Llama"),
        ("modern-bert-from-Phi-3", "modern-bert", "modern bert-from-Phi 3 (modern-bert tokenizer)"),
        ("ModernBERT", "jina-v2-code", "ModernBERT"),
    ],
)
def test_a_name_holds_only_the_word_that_is_wanted(name, strip, written):
    assert name_for(name, strip) == written == name_for(written, strip)

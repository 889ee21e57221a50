"""Choosing an encoding by trial, on real tokenizers and on ones trained here."""

from dataclasses import replace

import pytest
from gguf.constants import TokenType
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, decoders, normalizers, processors

from ggufpress.convert.vocab.pre_tokenizers import BY_NAME
from ggufpress.formats.vocab import MERGES, MODEL, NAME, PRE, PREFIX, TYPES, TokenRoles, id_key
from ggufpress.runtime.vocab import Case, VocabRuntime
from ggufpress.validate.vocab.choose import choose_vocab
from ggufpress.validate.vocab.probes import ProbeOptions
from support import trained
from support.parts import GPT2, SMOLLM2, hub_folder, llama_cpp_tree
from support.vocabs import failures, limits_of, llama_cpp_vectors, open_vocab

# Assigned characters of scripts that are older than either side's Unicode tables.
OLD_TEXT = st.text(
    st.characters(min_codepoint=9, max_codepoint=0x52F, exclude_categories=["Cn", "Cc"])
    | st.sampled_from(" \n\t語🙂")
)


def chosen(folder, scratch, **table):
    """The metadata and notes of the choice, and its checks."""
    with open_vocab(folder, scratch, **table) as vocab:
        choice = vocab.choose()
        return (
            {key: value.data for key, value in choice.metadata.items()},
            choice.notes,
            vocab.check(choice.metadata),
        )


def assert_round_trips(vocab, runtime):
    @settings(max_examples=150)
    @given(OLD_TEXT)
    def holds(text):
        rows = runtime.tokenize([Case(text)])
        assert rows == vocab.tokenizer.encode([text]) and runtime.detokenize(rows) == [text]

    holds()


@pytest.mark.parametrize(
    ("repo", "vectors"), [(GPT2, "gpt-2"), ("google-bert/bert-base-uncased", "bert-bge")]
)
def test_llama_cpps_own_vectors_pass_on_our_file(repo, vectors, tmp_path):
    texts, expected = llama_cpp_vectors(llama_cpp_tree(), vectors)
    with open_vocab(hub_folder(repo, weights=False), tmp_path) as vocab, VocabRuntime() as runtime:
        runtime.load(vocab.write(vocab.choose().metadata))
        assert runtime.tokenize([Case(text, parse_special=False) for text in texts]) == expected
        if repo == GPT2:
            assert_round_trips(vocab, runtime)


def test_a_fine_tune_of_smollm2_keeps_its_pre_and_loses_the_trigger_in_its_name(tmp_path):
    source = Tokenizer.from_file(str(hub_folder(SMOLLM2, weights=False) / "tokenizer.json"))
    source.add_tokens(["🚀", "<tool_call>"])
    roles = TokenRoles(special_ids={"eot": 16}, visible=frozenset([12]))
    with open_vocab(trained.save(source, tmp_path), tmp_path, visible=["<jupyter_output>"]) as plain:
        vocab = replace(plain, roles=roles)
        choice = vocab.choose("Delphi-3", rows=49216)
        checks = vocab.check(choice.metadata)
    types = choice.metadata[TYPES].data
    assert (choice.metadata[PRE].data, choice.metadata[NAME].data) == ("smollm", "Delphi 3")
    assert [types[n] for n in (1, 12, 14, 49153, 49215)] == [3, 4, 4, 4, TokenType.UNUSED]
    assert choice.metadata[id_key("eot")].data == 16
    assert not failures(checks) and {"visible_tokens", "new_unicode"} <= limits_of(checks).keys()
    assert all(
        any(word in note for note in choice.notes) for word in ("uses smollm", "Delphi 3", "'<gh_stars>'")
    )


def test_roberta_borrows_a_pre_to_strip_before_its_mask(tmp_path):
    metadata, notes, checks = chosen(hub_folder("FacebookAI/roberta-base", weights=False), tmp_path)
    assert metadata[PRE] == "jina-v2-code" and any("<mask>" in note for note in notes)
    assert metadata["ggufpress.tokenizer.lstrip_token_ids"] == (50264,)
    assert not failures(checks) and {"ascii_strip", "special_by_spelling"} <= limits_of(checks).keys()


def test_cased_wordpiece(tmp_path):
    metadata, _, checks = chosen(hub_folder("google-bert/bert-base-cased", weights=False), tmp_path)
    assert not metadata[PREFIX + "normalizer.lowercase"] and not metadata[PREFIX + "normalizer.strip_accents"]
    assert not failures(checks)
    assert limits_of(checks).keys() == {"space_mark", "wordpiece_characters", "long_words", "decoded_spaces"}


@pytest.mark.parametrize("prefix", [True, False])
def test_a_sentencepiece_model_is_exact(tmp_path, prefix):
    model = trained.sentencepiece_model(add_dummy_prefix=prefix, user_defined_symbols=["<tool>"])
    (tmp_path / "tokenizer.model").write_bytes(model)
    with open_vocab(tmp_path, tmp_path) as vocab, VocabRuntime() as runtime:
        metadata = vocab.choose().metadata
        assert {check.status for check in vocab.check(metadata).values()} == {"passed"}
        runtime.load(vocab.write(metadata))
        assert_round_trips(vocab, runtime)


def test_the_encoding_that_older_runtimes_get_wrong_needs_a_recipe(tmp_path):
    folder = trained.save(trained.sentencepiece_as_json(trained.sentencepiece_model(), "first"), tmp_path)
    metadata, _, checks = chosen(folder, tmp_path)
    assert metadata[MODEL] == "llama" and "sarvam-moe" in checks["token_ids"].limits[0].alternative
    assert not failures(checks) and limits_of(checks).keys() == {"space_prefix"}
    metadata, _, checks = chosen(folder, tmp_path, pre="sarvam-moe")
    assert metadata[MODEL] == "gpt2" and {check.status for check in checks.values()} == {"passed"}


def test_tekken(tmp_path):
    (pattern,) = BY_NAME["tekken"].patterns
    metadata, _, checks = chosen(
        trained.save_tekken(trained.byte_bpe([pattern]), tmp_path, pattern), tmp_path
    )
    assert metadata[PRE] == "tekken" and metadata[PREFIX + "add_bos_token"]
    assert not failures(checks) and "ascii_case" in limits_of(checks)


def test_a_rank_file_with_a_regex_in_tiktokens_dialect(tmp_path):
    (plain,) = BY_NAME["llama-bpe"].patterns
    pattern = plain.replace(r"\p{L}+", r"\p{L}++").replace("{1,3}", "{1,3}+")
    trained.save_ranks(trained.byte_bpe([plain], size=1000), tmp_path / "tokenizer.model")
    metadata, notes, checks = chosen(tmp_path, tmp_path, pattern=pattern)
    assert metadata[PRE] == "llama-bpe" and "as the source does" in notes[0] and not failures(checks)
    assert metadata["ggufpress.tokenizer.regexes"] == (pattern,)


def with_extra_split(pattern, folder):
    source = trained.byte_bpe(size=2000)
    source.pre_tokenizer = trained.splitter(pattern, *BY_NAME["qwen2"].patterns)
    return trained.save(source, folder)


def test_a_regex_that_llama_cpp_lacks_is_refused_with_a_text_that_shows_it(tmp_path):
    _, _, checks = chosen(with_extra_split(";", tmp_path), tmp_path)
    check = checks["token_ids"]
    assert (check.status, check.effect, check.repairable) == ("failed", "text", False)
    assert check.figures["share_affected_by_kind"]["C++"] > 0.005 and ";" in check.examples[0].text
    assert len(check.examples[0].text) <= 3


def test_an_inexact_regex_is_a_limit_within_the_bound_and_outside_chats(tmp_path):
    with open_vocab(with_extra_split("ж", tmp_path), tmp_path) as vocab:
        metadata = vocab.choose().metadata
        checks = vocab.check(metadata)
        limit = limits_of(checks)["inexact_regex"]
        assert not failures(checks) and "ж" in limit.example.text and "ordinary" in limit.description
        check = replace(vocab, options=ProbeOptions(chats=(limit.example.text,))).check(metadata)["token_ids"]
    assert (check.status, check.effect) == ("failed", "chat")


def test_a_strip_without_a_switch_is_a_limit_unless_the_template_uses_the_token(tmp_path):
    source = trained.byte_bpe(size=600)
    source.add_special_tokens([AddedToken("<|im_end|>", rstrip=True)])
    source.add_tokens([AddedToken("cat", single_word=True), "<ab", "b>>>"])
    source.normalizer = normalizers.NFC()
    with open_vocab(trained.save(source, tmp_path), tmp_path) as plain:
        vocab = replace(plain, options=ProbeOptions(corpus=("<ab>>>",)))
        checks = vocab.check(vocab.choose().metadata)
    assert not failures(checks) and {"token_rules", "overlapping_tokens", "nfc"} <= limits_of(checks).keys()
    check = chosen(trained.save(source, tmp_path, chat_template=trained.CHATML), tmp_path)[2]["token_ids"]
    assert check.status == "failed" and "rstrip" in check.examples[0].cause


def test_an_override_is_written_and_still_judged(tmp_path):
    folder = trained.save(trained.byte_bpe(size=600), tmp_path)
    metadata, _, checks = chosen(folder, tmp_path, pre="gpt-2", clean_spaces=True)
    assert metadata[PRE] == "gpt-2" and metadata[PREFIX + "clean_spaces"]
    assert {name: check.repairable for name, check in failures(checks).items()} == {
        "token_ids": True,
        "round_trip": True,
    }


@pytest.mark.parametrize(("adds_bos", "model"), [(True, "gemma4"), (False, "gpt2")])
def test_gemma_4_gets_a_tokenizer_that_ollama_leaves_alone(adds_bos, model, tmp_path):
    tokenizer = trained.sentencepiece_as_json(trained.sentencepiece_model(add_dummy_prefix=False))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    if adds_bos:
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    with open_vocab(trained.save(tokenizer, tmp_path / "source"), tmp_path) as vocab:
        choice = choose_vocab(vocab.source, name="model", architecture="gemma4", rows=None, vocab_only=True)
        assert (choice.metadata[MODEL].data, bool(choice.metadata[MERGES].data)) == (model, True)
        assert not failures(vocab.check(choice.metadata))

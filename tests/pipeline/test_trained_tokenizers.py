"""Tokenizers as their trainers' defaults make them get a right file, or a limit that is shown and proved."""

import re
from functools import partial

import pytest
import tokenizers
import transformers
from sentencepiece import SentencePieceTrainer

from ggufpress.formats.header_reader import read_header
from ggufpress.pipeline.request import resolve
from ggufpress.pipeline.source_text import open_request_tokenizer
from ggufpress.recipes.options import Options
from support.parts import ROOT
from support.press import rewritten, run_json, statuses
from support.tiny_models import write_json
from support.trained import CHATML

TEXTS = [str(ROOT / "measure/texts" / name) for name in ("prose.txt", "essays.txt", "code.txt")]
AS_IT_IS = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}


def sentencepiece_source(folder, config=None, **options):
    SentencePieceTrainer.train(
        input=TEXTS, model_prefix=str(folder / "tokenizer"), vocab_size=800, minloglevel=2, **options
    )
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "LlamaTokenizer", **(config or {})})
    return folder


def library_source(folder, normalizer=None, framing=None, unigram=False):
    special = ["<s>", "</s>", "<sop>", "<unk>"]
    tokenizer = tokenizers.SentencePieceUnigramTokenizer() if unigram else tokenizers.ByteLevelBPETokenizer()
    tokenizer.normalizer = normalizer
    tokenizer.train(
        TEXTS,
        vocab_size=600,
        show_progress=False,
        special_tokens=special,
        **{"unk_token": "<unk>"} if unigram else {},
    )
    if framing:
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            framing, None, list(zip(special, range(4), strict=True))
        )
    tokenizer.save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", {"bos_token": "<s>", "eos_token": "</s>"})
    return folder


def gated(folder):
    # Without byte tokens, or with them in a Unigram model, these two lose text.
    accepted = [f"--waive={limit}:Only ASCII is used." for limit in ("unknown_characters", "normalizer")]
    return run_json("build", folder, "--vocab-only", "--out", folder / "out", *accepted)


@pytest.mark.parametrize("model_type", ["unigram", "bpe"])
@pytest.mark.parametrize(
    "config",
    [
        {},
        {"add_bos_token": True},
        {"add_eos_token": True},
        {"tokenizer_class": "T5Tokenizer", "extra_ids": 0},
        {"tokenizer_class": "GemmaTokenizer"},
    ],
)
def test_a_text_is_framed_as_the_real_class_frames_it(model_type, config, tmp_path):
    sentencepiece_source(
        tmp_path, config, model_type=model_type, user_defined_symbols=["<pad>", "<bos>", "<eos>", "<mask>"]
    )
    with open_request_tokenizer(resolve(tmp_path, Options())) as tokenizer:
        assert tokenizer.encode([""], add_special=True) == [
            transformers.AutoTokenizer.from_pretrained(tmp_path).encode("")
        ]


@pytest.mark.parametrize(
    ("make", "limit"),
    [
        (partial(sentencepiece_source, model_type="bpe", **AS_IT_IS), "unknown_characters"),
        (partial(sentencepiece_source, model_type="bpe"), "normalizer"),
        (partial(sentencepiece_source, model_type="bpe", byte_fallback=True), "normalizer"),
        (partial(sentencepiece_source, byte_fallback=True), "unknown_characters"),
        (partial(library_source, normalizer=tokenizers.normalizers.NFKC()), "normalizer"),
        (partial(library_source, normalizer=tokenizers.normalizers.NFKC(), unigram=True), "sentencepiece"),
        (partial(library_source, framing="<s> <sop> $A"), "several_framing_tokens"),
    ],
)
def test_what_llama_cpp_cannot_do_is_a_limit_that_excuses_no_fault(make, limit, tmp_path):
    report = gated(make(tmp_path))
    assert limit in [each["name"] for check in report["checks"] for each in check["limits"]]
    [path] = tmp_path.glob("out/*.gguf")
    tokens = list(read_header(path).get("tokenizer.ggml.tokens"))
    first, second = tokens.index("e"), tokens.index("s")
    tokens[first], tokens[second] = "s", "e"
    path.write_bytes(rewritten(path, {"tokenizer.ggml.tokens": lambda _: tuple(tokens)}))
    assert statuses(run_json("validate", path, "--source", tmp_path, expect=1))["token_ids"] == "failed"


def test_a_limit_that_touches_ordinary_chats_leads_the_card_with_its_rate_and_the_other_file(tmp_path):
    special = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
    sentencepiece_source(tmp_path, model_type="bpe", byte_fallback=True, **AS_IT_IS)
    tokenizer = transformers.LlamaTokenizer.from_pretrained(tmp_path, legacy=False, chat_template=CHATML)
    tokenizer.add_tokens(special, special_tokens=True)
    tokenizer.save_pretrained(tmp_path)
    gated(tmp_path)
    top = (tmp_path / "out/README.md").read_text().partition("GGUF files of")[0]
    assert re.search(r"\*\*In (\d+) of \1 test chats, .*sarvam-moe.*older versions", top)

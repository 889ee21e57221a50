"""A limit of llama.cpp passes only if ordinary use does not meet it, or does not feel it."""

import shutil

import pytest
import torch
from sentencepiece import SentencePieceTrainer

from ggufpress.convert.checkpoint.packings.gptq import EARLY_3_BIT_OFFSETS
from ggufpress.validate.effects import MATERIAL_KL, has_random_weights
from support.adapters import save_adapter
from support.packed_models import pack_gptq
from support.parts import ROOT, SMOLLM2, hub_folder, program
from support.press import run, run_json, statuses
from support.proofs import in_this_process, mapped
from support.taught import taught_checkpoint
from support.tiny_models import edit_config, edit_weights, tiny_checkpoint, write_json

ENDLESS = "--waive=chat_stops:It knows only the questions that it was taught."
ACCEPTED = ("--waive", "space_prefix:Our prompts are sent as ids.")


@pytest.fixture(scope="module")
def taught(tmp_path_factory):
    return taught_checkpoint(tmp_path_factory.mktemp("taught") / "taught")


@pytest.fixture
def copy(taught, tmp_path):
    return shutil.copytree(taught, tmp_path / "taught")


def build(source, out, *options, expect=0):
    with in_this_process():
        document = run_json("build", source, "--quant", "F16", "--out", out, ENDLESS, *options, expect=expect)
    return {check["name"]: check for check in document.get("report", document)["checks"]}


def test_training_shows_in_the_embeddings(taught, tmp_path):
    assert has_random_weights(mapped(tiny_checkpoint(tmp_path)))
    assert not has_random_weights(mapped(taught))
    assert not has_random_weights(mapped(hub_folder(SMOLLM2)))


def test_other_ids_in_every_chat_are_measured_and_fail_until_that_one_limit_is_accepted(taught, tmp_path):
    check = build(taught, tmp_path, expect=1)["limit_effects"]
    assert check["status"] == "failed" and check["figures"]["effects"]["chats"] > MATERIAL_KL
    assert "--waive space_prefix:REASON" in check["summary"] and "sarvam-moe" in check["summary"]
    assert (
        build(taught, tmp_path, "--waive", "nfc:Another limit.", expect=1)["limit_effects"]["status"]
        == "failed"
    )

    assert build(taught, tmp_path, *ACCEPTED)["limit_effects"]["status"] == "limited"
    headline = (tmp_path / "README.md").read_text().partition(" GGUF\n\n")[2].partition("\n")[0]
    assert "mean KL" in headline and "accepts this: Our prompts are sent as ids." in headline


def test_the_file_that_has_the_sources_spaces_needs_no_waiver(taught, tmp_path):
    (tmp_path / "exact.toml").write_text(f'source = "{taught}"\ntokenizer.pre = "sarvam-moe"\n')
    checks = build(tmp_path / "exact.toml", tmp_path / "out")
    assert checks["chat"]["status"] == "passed" and "limit_effects" not in checks


@pytest.mark.parametrize(("window", "status"), [(4, "failed"), (1020, "limited"), (2000, "passed")])
def test_an_ignored_window_fails_only_where_it_is_felt(copy, tmp_path, window, status):
    edit_config(copy, model_type="mistral", architectures=["MistralForCausalLM"], sliding_window=window)
    edit_config(copy, remove=("attention_bias", "mlp_bias", "pretraining_tp"))
    check = build(copy, tmp_path / "out", *ACCEPTED, expect=int(status == "failed"))["source_outputs"]
    assert check["status"] == status
    assert ("--waive sliding_window:REASON" in check["summary"]) == (status == "failed")


def test_ordinary_text_that_is_lost_fails(tmp_path, bare_machine):
    texts = [str(ROOT / "measure/texts" / name) for name in ("prose.txt", "essays.txt", "code.txt")]
    settings = {"model_type": "unigram", "byte_fallback": True, "vocab_size": 800, "minloglevel": 2}
    SentencePieceTrainer.train(input=texts, model_prefix=str(tmp_path / "tokenizer"), **settings)
    write_json(tmp_path / "tokenizer_config.json", {"tokenizer_class": "LlamaTokenizer"})
    arguments = ("build", tmp_path, "--vocab-only", "--out", tmp_path / "out")
    assert "loses characters of ordinary text" in " ".join(run(*arguments, expect=1).output.split())
    assert (
        statuses(run_json(*arguments, "--waive", "unknown_characters:ASCII only."))["token_ids"] == "limited"
    )
    run(*arguments, expect=1)  # Neither the cache nor the folder remembers the waiver.


def as_early_gptqmodel(folder, meta):
    """It took the same three words from all zero points, as the second format holds them."""
    pack_gptq(folder, bits=3, sym=False, checkpoint_format="gptq_v2")

    def subtract(tensors):
        for name, words in tensors.items():
            if name.endswith(".qzeros"):
                tensors[name] = (words - torch.tensor(EARLY_3_BIT_OFFSETS).repeat(words.shape[1] // 3)).int()

    edit_weights(folder, subtract)
    settings = {"quant_method": "gptq", "bits": 3, "sym": False, "desc_act": False, "group_size": 32}
    edit_config(folder, quantization_config=settings | {"checkpoint_format": "gptq", "meta": meta})


def test_3_bit_gptq_of_gptqmodel_before_7_is_read_rightly(copy, tmp_path):
    as_early_gptqmodel(copy, {"quantizer": ["gptqmodel:6.0.3"]})
    checks = build(copy, tmp_path / "out", *ACCEPTED)
    assert checks["source_outputs"]["figures"]["trained"] and checks["quality"]["status"] == "passed"


def test_a_packed_source_that_predicts_nothing_was_misread(copy, tmp_path):
    as_early_gptqmodel(copy, {})
    assert "was misread" in build(copy, tmp_path / "out", *ACCEPTED, expect=1)["quality"]["summary"]


def test_an_adapter_that_ruins_its_trained_base_fails(taught, tmp_path):
    save_adapter(taught, tmp_path / "ruinous", lora_alpha=5000)
    assert (
        "was misread"
        in build(tmp_path / "ruinous", tmp_path / "out", *ACCEPTED, expect=1)["quality"]["summary"]
    )


@pytest.mark.long
def test_a_reranker_that_needs_token_types_fails_and_the_shipped_one_ranks_as_its_source(tmp_path):
    program("llama-server")
    bert = "cross-encoder/ms-marco-MiniLM-L6-v2"
    assert (
        "--waive token_types:REASON" in build(bert, tmp_path / "bert", expect=1)["source_outputs"]["summary"]
    )
    ranking = build(bert, tmp_path / "bert", "--waive", "token_types:Only to measure.")["rerank_server"]
    assert ranking["status"] == "limited" and ranking["figures"]["other_top"] > 0
    ranking = build("mmarco-mminilmv2-l12", tmp_path / "shipped")["rerank_server"]
    assert (ranking["status"], ranking["figures"]["other_top"]) == ("passed", 0)

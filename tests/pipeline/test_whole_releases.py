"""A release holds nothing unproved, lacks nothing unasked, and says how much was proved."""

import json
import shutil
from pathlib import Path

import pytest
import transformers
from huggingface_hub import ModelCard

from ggufpress.formats.findings import caveat
from ggufpress.formats.header_reader import read_header
from ggufpress.formats.report import Check
from ggufpress.validate.gate import make_report
from support.adapters import save_adapter
from support.parts import program
from support.press import UNPROVED, run, run_json, statuses, tensor_bytes
from support.proofs import in_this_process
from support.small_source import TEMPLATE, edit_json
from support.tiny_models import edit_config, tiny_checkpoint

YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64, "rope_theta": 500000.0}
QUANT = ("--quant", "Q8_0", "--out", "out")


def test_an_adapter_beside_its_base_is_applied(source):
    save_adapter(source, "apart")
    together = shutil.copytree(source, "together")
    for path in Path("apart").glob("adapter_*"):
        shutil.copy(path, together)
    with in_this_process():
        assert statuses(run_json("build", together, *QUANT))["source_outputs"] == "passed"
    for name in ("apart", "small"):
        run("convert", name, "--quant", "Q8_0", "--out", f"{name}-out")
    found, adapted, base = (
        tensor_bytes(next(Path(out).glob("*.gguf"))) for out in ("out", "apart-out", "small-out")
    )
    assert found == adapted != base


@pytest.mark.parametrize(
    ("family", "settings", "named"),
    [
        ("olmo3", {"rope_parameters": YARN}, "factor in rope_parameters"),
        (
            "gemma3_text",
            {"rope_parameters": {"rope_type": "linear", "factor": 8.0}},
            "factor in rope_parameters",
        ),
        ("llama", {"rope_theta": 123456.0}, "rope_theta to 123456"),
    ],
)
def test_a_rope_setting_that_transformers_drops_is_an_error(family, settings, named, tmp_path):
    edit_config(tiny_checkpoint(tmp_path, family), **settings)
    said = run("check", tmp_path, expect=3).stderr
    assert named in said and "does not use" in said


def test_a_model_that_hears_is_built_only_without_its_audio_and_says_so(source, bare_machine):
    edit_config(source, audio_config={"d_model": 8})
    tags = "pipeline_tag: automatic-speech-recognition\ntags: [audio, chat, speech-translation]"
    (source / "README.md").write_text(f"---\nlicense: mit\n{tags}\n---\n")
    assert "--leave-out audio" in run("build", source, *QUANT, expect=3).stderr
    run("build", source, *QUANT, "--leave-out", "audio")
    card = ModelCard.load("out/README.md")
    assert (card.data.pipeline_tag, card.data.tags) == ("text-generation", ["gguf", "ggufpress", "chat"])
    assert card.text.index("take no audio") < card.text.index("## ")
    assert read_header(Path("out/small-Q8_0.gguf")).get("general.tags") == ("chat", "text-generation")


def test_a_template_that_llama_cpps_engine_never_saw_is_not_published(source, monkeypatch, request):
    edit_json(
        source / "tokenizer_config.json", chat_template=TEMPLATE.replace("m.content", "m.content | wordwrap")
    )
    publish = ("publish", source, *QUANT, "--to", "place", UNPROVED[0])
    program("llama-server")
    assert "wordwrap" in run(*publish, expect=1).stderr
    request.getfixturevalue("bare_machine")
    assert "needs the check chat_server" in run(*publish, expect=1).stderr
    assert not list(Path().glob("place/*"))


def test_a_file_that_was_never_run_is_not_published(source, bare_machine):
    publish = ("publish", source, *QUANT, "--to", "place", "--memory", "1k", *UNPROVED)
    assert "needs the check loads" in run(*publish, expect=1).stderr
    run(*publish, "--waive", "loads:No machine holds it.")
    assert "not shown that the files load and run" in Path("place/README.md").read_text()


def test_the_last_line_and_the_headline_say_that_no_weight_was_compared(source, bare_machine):
    last_line = run("build", source, *QUANT).stdout.splitlines()[-1]
    card = ModelCard.load("out/README.md").text
    assert (
        "weights were not compared" in last_line and "weights were not compared" in card.partition("## ")[0]
    )
    assert not any(word in card for word in ("source_outputs", "source\\_outputs", "token_ids", "nstall"))


def test_a_stored_report_of_a_partial_proof_still_says_how_much_ran():
    figures = {"whole_model": False, "layers": [0, 1, 2, 3], "all_layers": 24, "experts": 0}
    proof = Check(name="source_outputs", status="passed", summary="", figures=figures)
    assert "4 of 24 layers" in caveat(make_report("lab/model", (), [proof], ()))


@pytest.mark.parametrize("tokenizer_class", ["PreTrainedTokenizerFast", "Qwen2Tokenizer", "GPT2Tokenizer"])
def test_add_eos_token_counts_only_if_the_sources_class_reads_it(source, tokenizer_class):
    edit_json(source / "tokenizer_config.json", add_eos_token=True, tokenizer_class=tokenizer_class)
    assert statuses(run_json("build", source, "--vocab-only", "--out", "out"))["chat"] == "passed"
    adds_eos = bool(transformers.AutoTokenizer.from_pretrained(source).encode(""))
    assert read_header(Path("out/small-vocab.gguf")).get("tokenizer.ggml.add_eos_token") is adds_eos


def test_a_fitted_quant_is_pulled_from_the_hub_by_its_files_name(source, hub, bare_machine):
    Path("own.toml").write_text('source = "small"\nquants = ["MINE"]\nmixes.MINE.base = "Q8_0"\n')
    run("publish", "own.toml", "--out", "out", "--to", "hf://lab/small-GGUF", *UNPROVED)
    card = hub.read("lab/small-GGUF", "README.md").decode()
    assert "ollama run hf.co/lab/small-GGUF:small-MINE.gguf" in card
    assert json.loads(hub.read("lab/small-GGUF", "params"))["stop"] == ["<|im_end|>"]

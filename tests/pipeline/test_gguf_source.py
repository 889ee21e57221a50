"""A GGUF file as the source, and as the layout of a mix."""

from pathlib import Path

import pytest

from ggufpress.formats.header import f32, string
from ggufpress.formats.header_reader import read_header
from support.parts import program
from support.press import PLAIN, rewritten, run, run_json, statuses, tensor_bytes
from support.published import quantized, unquantized
from support.seeing_models import seeing_checkpoint
from support.small_source import TEMPLATE, write_source

NO_SERVER = "--waive=chat_server:This test is about something else."


@pytest.fixture
def whole(source):
    return unquantized(source, Path("theirs"))


def types(path):
    return {tensor.name: tensor.type for tensor in read_header(Path(path)).tensors}


@pytest.mark.parametrize("split", [(), ("--split-size", "100K")])
def test_a_file_or_a_split_set_gives_the_tensors_that_the_checkpoint_does(source, split, bare_machine):
    whole = unquantized(source, Path("theirs"), "small", *split)
    Path("theirs/LICENSE").write_text("Of something else that was downloaded.")
    report = run_json("build", whole, "--quant", "Q4_K_M", PLAIN)
    run("convert", source, "--quant", "Q4_K_M", PLAIN, "--out", "direct")
    made, direct = Path("dist/small/small-Q4_K_M.gguf"), Path("direct/small-Q4_K_M.gguf")
    assert tensor_bytes(made) == tensor_bytes(direct)
    assert read_header(made).metadata == read_header(direct).metadata
    assert "source_outputs" not in statuses(report) and statuses(report)["read_back"] == "passed"
    card = Path("dist/small/README.md").read_text()
    assert f"**The reference is the GGUF file {whole.name}." in card and "license: mit" in card
    assert not Path("dist/small/LICENSE").exists()


def test_calibration_a_fit_and_a_new_template_work_without_a_checkpoint(whole):
    program("llama-server")
    whole.write_bytes(rewritten(whole, {"general.sampling.xtc_probability": f32(0.25)}))
    Path("t.jinja").write_text("{{ 'Be brief. ' }}" + TEMPLATE)
    Path("text.txt").write_text("The ferry leaves at nine, and the last one is back before dark. " * 200)
    report = run_json(
        "build", whole, "--fit", "Q4_0", "--calibration", "text.txt", "--chat-template", "t.jinja"
    )
    header = read_header(Path("dist/small/small-Q4_0_FIT.gguf"))
    assert header.get("tokenizer.chat_template").startswith("{{ 'Be brief. ' }}")
    assert header.get("general.sampling.xtc_probability") == 0.25
    assert report["changed_chats"][0]["source"] and statuses(report)["chat_server"] == "passed"


def test_with_a_checkpoint_the_whole_gate_runs(source, whole):
    whole.write_bytes(rewritten(whole, {"tokenizer.ggml.pre": string("qwen2")}))
    options = ("--checkpoint", source, "--quant", "Q8_0")
    report = run_json("build", whole, *options)
    assert statuses(report)["source_outputs"] == "passed" and not report["reference_file"]
    assert read_header(Path("dist/small/small-Q8_0.gguf")).get("tokenizer.ggml.pre") == "gpt-2"
    whole.write_bytes(rewritten(whole, {"llama.rope.freq_base": f32(100.0)}))
    assert statuses(run_json("build", whole, *options, expect=1))["source_outputs"] == "failed"


def test_a_quant_of_another_model_than_the_checkpoint_fails(whole, tmp_path):
    other = write_source(tmp_path / "other", seed=1)
    report = run_json(
        "build", quantized(whole, "Q8_0"), "--checkpoint", other, "--quant", "Q4_0", PLAIN, expect=1
    )
    assert statuses(report)["source_outputs"] == "failed"


def test_quantizing_again_needs_consent_except_from_q8_0(whole):
    small, large, options = quantized(whole, "Q5_0"), quantized(whole, "Q8_0"), ("--quant", "Q4_0", PLAIN)
    assert "--requantize" in run("build", small, *options, expect=2).stderr
    assert "not be what its name says" in run("build", large, "--quant", "BF16", expect=2).stderr
    for path, consent in ((small, ["--requantize"]), (large, [])):
        run("build", path, *options, *consent)
        assert f"quantized again from {path.name}" in Path("dist/small/README.md").read_text()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-999]), "bytes early"),
        (lambda path: path.write_bytes(rewritten(path, without_tensors=True)), "no whole model"),
        (lambda path: path.write_bytes(rewritten(path, {"general.architecture": string("new")})), "new"),
    ],
)
def test_a_file_that_is_no_usable_model_is_refused(whole, change, message):
    change(whole)
    assert message in run("build", whole, expect=3).stderr


@pytest.mark.parametrize(
    "address",
    [
        "hf://them/small-GGUF/bf16/small-BF16.gguf",
        "https://huggingface.co/them/small-GGUF/resolve/main/bf16/small-BF16.gguf?download=true",
        "them/small-GGUF",
    ],
)
def test_a_file_on_the_hub_is_watched_and_republished(hub, whole, address, bare_machine):
    hub.put("them/small-GGUF", {"bf16/small-BF16.gguf": whole.read_bytes(), "LICENSE": "MIT"})
    Path("recipes").mkdir()
    waiver = 'waivers.chat_server = "Not here."\ndestination.to = "hf://you/{name}-GGUF"'
    Path("recipes/r.toml").write_text(f'source = "{address}"\nquants = ["Q8_0"]\n{waiver}')
    assert "1 stale" in run("watch").stdout
    run("republish")
    assert {"small-Q8_0.gguf", "LICENSE"} < {*hub.repos["you/small-GGUF"].files}
    assert "1 current" in run("watch").stdout
    hub.put(
        "them/small-GGUF", {"bf16/small-BF16.gguf": rewritten(whole, {"general.sampling.temp": f32(0.5)})}
    )
    run("republish")
    assert read_header(Path("dist/r/small-Q8_0.gguf")).get("general.sampling.temp") == 0.5


def test_a_private_checkpoint_beside_it_is_not_named_openly(hub, source, whole):
    hub.put("them/secret", source, private=True)
    result = run("publish", whole, "--checkpoint", "them/secret", "--to", "hf://you/x", NO_SERVER, expect=2)
    assert "them/secret is private" in result.stderr


@pytest.mark.long
def test_its_projector_comes_along_and_another_models_does_not(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = seeing_checkpoint(tmp_path / "eyes", "gemma3")
    whole = unquantized(source, Path("theirs"), "eyes")
    Path("theirs/mmproj-another-BF16.gguf").write_bytes(b"")
    report = run_json("build", whole, "--quant", "Q8_0")
    assert statuses(report)["projector_loads"] == "passed"
    name = "mmproj-eyes-F16.gguf"
    assert Path("dist/eyes", name).read_bytes() == Path("theirs", name).read_bytes()
    card = Path("dist/eyes/README.md").read_text()
    assert "pipeline_tag: image-text-to-text" in card and "the file and the projector" in card
    report = run_json("build", whole, "--quant", "Q8_0", "--checkpoint", source, "--out", "proved")
    assert statuses(report)["projector_outputs"] in ("passed", "limited")


def test_a_layout_is_copied_from_a_header_on_the_hub(hub, source, whole):
    theirs = quantized(whole, "Q4_0", "--tensor-type", "blk.1.ffn_down=q6_k", "--tensor-type", "attn_k=f32")
    hub.put("them/small-GGUF", {"small-Q4_K_XL.gguf": theirs.read_bytes()})
    address = "hf://them/small-GGUF/small-Q4_K_XL.gguf"
    run("build", source, "--layout", address, PLAIN)
    assert types("dist/small/small-Q4_K_XL_COPY.gguf") == types(theirs)
    assert not list(Path("hub-cache").rglob("*.gguf"))

    Path("r.toml").write_text(
        f'source = "small"\nquants = ["MINE"]\n[mixes.MINE]\ntypes_file = "{theirs}"\ntypes.attn_v = "Q8_0"'
    )
    run("convert", "r.toml", PLAIN)
    expected = {name: "Q8_0" if "attn_v" in name else kind for name, kind in types(theirs).items()}
    assert types("dist/r/small-MINE.gguf") == expected
    theirs.write_bytes(quantized(whole, "Q5_0").read_bytes())
    assert "tensor types changed" in run("convert", "r.toml", PLAIN).stderr


def test_the_layout_of_another_model_is_refused(source, whole):
    whole.write_bytes(whole.read_bytes().replace(b"blk.1.", b"blk.7."))
    assert "of another model" in run("convert", source, "--layout", whole, PLAIN, expect=2).stderr


@pytest.mark.parametrize(
    ("name", "option"), [("mmproj-lab_small-F16.gguf", "--text-only"), ("mtp-lab.gguf", "--leave-out=drafts")]
)
def test_a_file_that_may_be_its_projector_or_draft_is_not_dropped_unasked(whole, name, option):
    Path("theirs", name).write_bytes(b"")
    assert f"{name} lies beside" in run("convert", whole, "--quant", "Q8_0", expect=2).stderr
    run("convert", whole, "--quant", "Q8_0", option)


def test_init_names_the_file(whole):
    run("init", whole)
    assert run_json("check", "recipes/small.toml")["report"]["reference_file"] == whole.name

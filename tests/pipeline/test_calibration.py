"""Calibration texts, compensated rounding and ladders, from the command line."""

import json
from pathlib import Path

import numpy as np
import pytest

from ggufpress.convert.quantize import rounding
from ggufpress.formats.findings import Quality, beaten_quants
from ggufpress.formats.header_reader import read_header
from ggufpress.formats.imatrix import read_imatrix
from ggufpress.formats.quants import FILE_TYPES, quant_names
from ggufpress.measure.texts import builtin_prose
from support.parts import MINILM
from support.press import run, run_json, tensor_bytes
from support.synthetic import stored_tensors
from support.tiny_models import tiny_checkpoint

RECIPE = """
source = "small"
quants = ["Q8_0", "Q4_0"]
rounding = "compensated"
imatrix.sampled_tokens = 2048
imatrix.publish_text = true
"""
CHAT = {"messages": [{"role": "user", "content": "Ahoy?"}, {"role": "assistant", "content": "Ahoy!"}]}


@pytest.fixture
def recipe(source):
    Path("own.toml").write_text(RECIPE)
    return "own.toml"


def quality(report, quant):
    return next(
        c["figures"]["kl"]
        for c in report["checks"]
        if c["figures"].get("quant") == quant and "kl" in c["figures"]
    )


def test_a_quant_that_needs_a_matrix_gets_one_from_the_models_own_text(source, bare_machine):
    Path("own.toml").write_text('source = "small"\n[imatrix]\nsampled_tokens = 1024\npublish_text = true\n')
    for out in ("first", "second"):
        manifest = run_json("convert", "own.toml", "--quant", "IQ2_M", "--quant", "Q4_0", "--out", out)
    text = Path("first/small-calibration.txt").read_bytes()
    assert (text == Path("second/small-calibration.txt").read_bytes(), b"<|im_start|>user\n" in text) == (
        True,
        True,
    )
    assert [entry["quant"] for entry in manifest["files"] if "calibration" in entry["inputs"]] == ["IQ2_M"]
    assert "small-calibration.txt" in Path("first/README.md").read_text()
    assert "Sampling" not in run("convert", "own.toml", "--quant", "IQ2_XS", "--out", "first").stderr


def test_a_model_that_cannot_sample_gets_the_built_in_text(tmp_path):
    run("convert", MINILM, "--quant", "Q4_0", "--sample-calibration", "--out", tmp_path)
    assert "#include" in (tmp_path / "all-MiniLM-L6-v2-calibration.txt").read_text()


def test_chats_go_through_the_template_and_can_be_added_to(recipe):
    lines = [json.dumps(CHAT), "", json.dumps({"text": "Plain words."})] * 9
    Path("chats.jsonl").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    own = "<|im_start|>user\nAhoy?<|im_end|>\n<|im_start|>assistant\nAhoy!<|im_end|>\nPlain words.\n\n" * 9
    run("convert", recipe, "--calibration", "chats.jsonl")
    assert Path("dist/own/small-calibration.txt").read_text() == own
    run("convert", recipe, "--calibration", "chats.jsonl", "--sample-calibration")
    both = Path("dist/own/small-calibration.txt").read_text()
    assert both.startswith(own) and len(both) > len(own) + 1000

    Path("chats.jsonl").write_text(json.dumps(CHAT) + '\n{"question": "Why?"}')
    assert "chats.jsonl, line 2" in run("convert", recipe, "--calibration", "chats.jsonl", expect=2).stderr


def test_compensated_files_pass_the_gate_with_less_error_and_say_what_they_are(recipe, bare_machine):
    plain = run_json("build", recipe, "--rounding", "ggml", "--sample-calibration", "--out", "plain")
    better = run_json("build", recipe, "--out", "better")
    assert quality(better, "Q4_0") < 0.9 * quality(plain, "Q4_0")
    assert tensor_bytes(Path("plain/small-Q8_0.gguf")) == tensor_bytes(Path("better/small-Q8_0.gguf"))
    heads = [stored_tensors(Path(out, "small-Q4_0.gguf"))["token_embd.weight"] for out in ("plain", "better")]
    assert heads[0] != heads[1]
    assert Path("plain/small-imatrix.gguf").read_bytes() == Path("better/small-imatrix.gguf").read_bytes()
    labels = [
        read_header(Path(name)).get("quantize.rounding")
        for name in ("plain/small-Q4_0.gguf", "better/small-Q4_0.gguf")
    ]
    assert labels == [None, "compensated"]
    files = json.loads(Path("better/manifest.json").read_text())["files"]
    assert [entry["quant"] for entry in files if entry["rounding"] == "compensated"] == ["Q4_0"]
    assert "In Q4_0, ggufpress's rounding compensates" in Path("better/README.md").read_text()
    assert not list(Path("better").glob(".ggufpress-unfinished*"))


def test_an_interrupted_run_goes_on_from_its_last_tensor_to_the_same_bytes(recipe, monkeypatch):
    run("convert", recipe, "--out", "whole")
    rounded, round_tensor = [], rounding._round_tensor

    def interrupted(tensor, *arguments):
        rounded.append(tensor.name)
        if len(rounded) == 6:
            raise KeyboardInterrupt
        round_tensor(tensor, *arguments)

    monkeypatch.setattr(rounding, "_round_tensor", interrupted)
    run("convert", recipe, "--out", "resumed", "--threads", 1, expect=130)
    said = run("convert", recipe, "--out", "resumed", "--threads", 1).stderr
    assert ("Sampling" in said, "Computing the importance" in said) == (False, False)
    assert [name for name in dict.fromkeys(rounded) if rounded.count(name) > 1] == [rounded[5]]
    assert Path("resumed/small-Q4_0.gguf").read_bytes() == Path("whole/small-Q4_0.gguf").read_bytes()


@pytest.mark.long
def test_experts_that_see_few_tokens_get_ggmls_rounding(tmp_path):
    source = tiny_checkpoint(tmp_path / "source", "qwen3_moe")
    (tmp_path / "text.txt").write_text("The ferry leaves at nine, and the last one is back before dark. " * 6)
    blocks = []
    for kind in ("ggml", "compensated"):
        options = ("--quant", "Q4_0", "--calibration", tmp_path / "text.txt", "--out", tmp_path / kind)
        run("build", source, *options, "--rounding", kind)
        _, data = stored_tensors(tmp_path / kind / "source-Q4_0.gguf")["blk.0.ffn_up_exps.weight"]
        blocks.append(np.frombuffer(data, np.uint8).reshape(8, -1))
    counts = (
        read_imatrix(tmp_path / "ggml" / "source-imatrix.gguf").entries["blk.0.ffn_up_exps.weight"].counts
    )
    assert 0 < (counts < 64).sum() < 8
    assert (blocks[0] == blocks[1]).all(axis=1).tolist() == (counts < 64).tolist()


def test_ladders_name_their_quants_and_a_repeated_file_is_named(source):
    full = quant_names(["full"], ())
    assert (len(full), len(set(full) - set(FILE_TYPES))) == (24, 5)
    assert quant_names(["Short", "q4_k"], ()) == ("Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "Q3_K_M")
    said = run(
        "convert", source, "--quant", "Q4_K_L", "--quant", "Q4_K_M", "--quant", "Q4_0", "--out", "out"
    ).stderr
    assert said.count("same tensors") == 1
    assert "| The same tensors as Q4_K_M |" in Path("out/README.md").read_text()


def test_a_quant_is_beaten_only_beyond_the_error():
    def measured(quant, size, kl):
        return Quality(quant, size, "BF16", {"kl": kl, "kl_standard_error": 0.005}, 256)

    ladder = [measured("Q4_0", 100, 0.1), measured("Q4_K_S", 95, 0.09), measured("IQ4_XS", 90, 0.08)]
    assert beaten_quants(ladder) == {"Q4_0": "IQ4_XS"}


def test_a_mix_may_have_any_name_that_leaves_each_tag_its_own_file(source, bare_machine):
    mixes = (
        '[mixes.UD-Q4_0]\nbase = "Q5_0"\n[mixes."4.5bpw"]\nbase = "Q4_1"\n[mixes.Q4_0-XL]\nbase = "Q5_0"\n'
    )
    Path("own.toml").write_text(f'source = "small"\nquants = ["Q4_0", "UD-Q4_0", "4.5bpw"]\n{mixes}')
    run("build", "own.toml")
    assert Path("dist/own/small-UD-Q4_0.gguf").exists() and Path("dist/own/small-4.5BPW.gguf").exists()
    said = run("convert", "own.toml", "--quant", "Q4_0", "--quant", "Q4_0-XL", "--out", "x", expect=2).stderr
    assert "repo:Q4_0` would load small-Q4_0-XL.gguf" in said


def test_a_quality_text_that_is_partly_the_calibration_text_is_named(source):
    prose = builtin_prose()
    Path("calibration.txt").write_text(prose[:3000])
    Path("own.toml").write_text('source = "small"\nquality.text = "scored.txt"\n')
    for start, expected in ((2000, True), (3000, False)):
        Path("scored.txt").write_text(prose[start : start + 2000])
        options = ("--quant", "Q4_0", "--calibration", "calibration.txt", "--out", start)
        assert ("will flatter" in run("convert", "own.toml", *options).stderr) == expected

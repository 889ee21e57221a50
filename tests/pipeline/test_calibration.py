"""Calibration texts, compensated rounding and ladders, from the command line."""

import json
import re
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from ggufpress.calibrate import rounded_files
from ggufpress.formats.findings import Quality, beaten_quants
from ggufpress.formats.header_reader import read_header
from ggufpress.formats.imatrix import read_imatrix, write_imatrix
from ggufpress.formats.quants import FILE_TYPES, quant_names
from ggufpress.measure.texts import builtin_prose, builtin_text
from support.parts import MINILM
from support.press import PLAIN, run, run_json, tensor_bytes
from support.small_source import TEMPLATE, edit_json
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
        manifest = run_json("convert", "own.toml", "--quant", "IQ2_M", "--quant", "Q4_0", "--out", out, PLAIN)
    text = Path("first/small-calibration.txt").read_bytes()
    assert (text == Path("second/small-calibration.txt").read_bytes(), b"<|im_start|>user\n" in text) == (
        True,
        True,
    )
    assert [entry["quant"] for entry in manifest["files"] if "calibration" in entry["inputs"]] == ["IQ2_M"]
    assert "small-calibration.txt" in Path("first/README.md").read_text()
    assert "Sampling" not in run("convert", "own.toml", "--quant", "IQ2_XS", "--out", "first", PLAIN).stderr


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
    # ggml rounds the inputs of BF16 weights to BF16, and the pass that compensates does not.
    theirs, ours = (read_imatrix(Path(out, "small-imatrix.gguf")).entries for out in ("plain", "better"))
    assert ours.keys() == theirs.keys()
    for name, entry in theirs.items():
        np.testing.assert_allclose(ours[name].sums, entry.sums, rtol=0.02)
    labels = [
        read_header(Path(name)).get("quantize.rounding")
        for name in ("plain/small-Q4_0.gguf", "better/small-Q4_0.gguf")
    ]
    assert labels == [None, "compensated"]
    files = json.loads(Path("better/manifest.json").read_text())["files"]
    assert [entry["quant"] for entry in files if entry["rounding"] == "compensated"] == ["Q4_0"]
    assert "In Q4_0, ggufpress's rounding compensates" in Path("better/README.md").read_text()
    assert not list(Path("better").glob(".ggufpress-unfinished*"))


@pytest.mark.parametrize("kind", ["compensated", "best"])
def test_an_interrupted_run_goes_on_from_its_last_tensor_to_the_same_bytes(recipe, kind, monkeypatch):
    convert = ("convert", recipe, "--rounding", kind, "--out")
    run(*convert, "whole")
    rounded, round_rows = [], rounded_files._round

    def interrupted(rounder, wanted, *arguments):
        rounded.append(wanted.tensor.name)
        if len(rounded) == 7:
            raise KeyboardInterrupt
        return round_rows(rounder, wanted, *arguments)

    monkeypatch.setattr(rounded_files, "_round", interrupted)
    run(*convert, "resumed", "--threads", 1, expect=130)
    assert "Sampling" not in run(*convert, "resumed", "--threads", 1).stderr
    assert [name for name in dict.fromkeys(rounded) if rounded.count(name) > 1] == [rounded[6]]
    assert Path("resumed/small-Q4_0.gguf").read_bytes() == Path("whole/small-Q4_0.gguf").read_bytes()


def test_one_pass_serves_a_ladder_and_a_later_quant_gets_the_same_bytes(recipe):
    said = run(
        "convert", recipe, "--quant", "Q4_0", "--quant", "Q5_1", "--quant", "IQ4_NL", "--out", "a"
    ).stderr
    assert (said.count("Calibrating and rounding..."), "Computing the importance" in said) == (1, False)
    for quant in ("Q4_0", "Q5_1"):
        run("convert", recipe, "--quant", quant, "--out", "b")
    assert Path("a/small-Q5_1.gguf").read_bytes() == Path("b/small-Q5_1.gguf").read_bytes()


def test_best_aims_at_the_quants_own_embeddings_so_a_change_of_those_rounds_all_again(tmp_path):
    source = tiny_checkpoint(tmp_path / "source", "olmo2", tie_word_embeddings=False)
    (tmp_path / "text.txt").write_text(builtin_prose())

    def converted(embeddings_type, out):
        mix = f'[mixes.OWN]\nbase = "Q4_0"\ntypes = {{ token_embd = "{embeddings_type}" }}'
        (tmp_path / "own.toml").write_text(f'source = "{source}"\nquants = ["OWN"]\n{mix}')
        options = ("--rounding", "best", "--calibration", tmp_path / "text.txt", "--out", tmp_path / out)
        run("convert", tmp_path / "own.toml", *options)
        return stored_tensors(tmp_path / out / "source-OWN.gguf")

    before, after, fresh = converted("Q4_0", "a"), converted("Q8_0", "a"), converted("Q8_0", "b")
    assert after == fresh
    assert after["blk.0.attn_output.weight"] != before["blk.0.attn_output.weight"]


def test_the_matrix_is_the_same_whichever_compensated_rounding_asks_for_it(recipe):
    for kind in ("compensated", "best"):
        run("convert", recipe, "--rounding", kind, "--out", kind)
    assert Path("best/small-imatrix.gguf").read_bytes() == Path("compensated/small-imatrix.gguf").read_bytes()


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has /dev/full.")
def test_a_disk_that_fills_during_the_pass_is_named(recipe, monkeypatch):
    open_path = Path.open

    def onto_a_full_disk(path, *arguments, **options):
        is_rounded = path.name.endswith("Q4_0.partial")
        return open_path(Path("/dev/full") if is_rounded else path, *arguments, **options)

    monkeypatch.setattr(Path, "open", onto_a_full_disk)
    said = run("convert", recipe, expect=4).stderr
    assert "No space left" in said and "Free some disk space" in said


def test_the_sampled_text_has_the_conversations_that_the_template_can_write(recipe, source):
    Path(recipe).write_text(RECIPE.replace("2048", "16384").replace("compensated", "ggml"))
    tools = "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}"
    thinking = "{% if enable_thinking %}<think>{% endif %}"
    for out, template in (("plain", TEMPLATE), ("rich", tools + TEMPLATE + thinking)):
        edit_json(source / "tokenizer_config.json", chat_template=template)
        run("convert", recipe, "--quant", "Q4_0", "--sample-calibration", "--out", out)
    plain, rich = (Path(out, "small-calibration.txt").read_text() for out in ("plain", "rich"))
    assert "Vienna" in plain and "kettle" not in plain
    assert all(part in rich for part in ("Vienna", "find_orders", "held at depot", "assistant\n<think>"))


def test_an_entry_serves_each_tensor_with_its_input_and_a_gap_stops_the_build(tmp_path):
    source = tiny_checkpoint(tmp_path / "source", "qwen3_moe")
    (tmp_path / "text.txt").write_text(builtin_prose())
    convert = ("convert", source, PLAIN, "--quant", "Q4_0", "--out")
    run(*convert, tmp_path / "own", "--calibration", tmp_path / "text.txt")
    matrix = read_imatrix(tmp_path / "own" / "source-imatrix.gguf")
    fused = {re.sub("ffn_(gate|up)_exps", "ffn_gate_up_exps", name): e for name, e in matrix.entries.items()}
    fused = {re.sub(r"attn_[qkv]\.", "attn_qkv.", name): entry for name, entry in fused.items()}
    write_imatrix(tmp_path / "fused.gguf", replace(matrix, entries=fused))
    run(*convert, tmp_path / "fused", "--imatrix", tmp_path / "fused.gguf")
    assert len({tensor_bytes(tmp_path / out / "source-Q4_0.gguf") for out in ("own", "fused")}) == 1

    del fused["blk.1.ffn_down_exps.weight"]
    write_imatrix(tmp_path / "gap.gguf", replace(matrix, entries=fused))
    said = run(*convert, tmp_path / "gap", "--imatrix", tmp_path / "gap.gguf", expect=3).stderr
    assert "has no values for blk.1.ffn_down_exps.weight." in said


@pytest.mark.long
def test_compensated_experts_pass_the_gate_and_their_coverage_is_reported(tmp_path):
    source = tiny_checkpoint(tmp_path / "source", "qwen3_moe")
    (tmp_path / "text.txt").write_text(builtin_text("essays.txt"))
    options = ("--quant", "Q4_0", "--calibration", tmp_path / "text.txt")
    plain, better = (
        run_json("build", source, *options, "--rounding", kind, "--out", tmp_path / kind)
        for kind in ("ggml", "compensated")
    )
    assert quality(better, "Q4_0") < quality(plain, "Q4_0")
    entries = read_imatrix(tmp_path / "ggml" / "source-imatrix.gguf").entries
    counts = np.concatenate([entry.counts for name, entry in entries.items() if "_exps" in name])
    assert any(
        f"saw from {counts.min():,.0f} to {counts.max():,.0f} tokens" in note for note in better["notes"]
    )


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

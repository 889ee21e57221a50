"""What `build`, `validate` and `publish` may claim, and the faults in keys and names that they refuse."""

import json
from pathlib import Path

import pytest

from ggufpress.formats.header import f32, i32, string, u32
from ggufpress.formats.vocab import id_key
from support.press import UNPROVED, rewritten, run, run_json, statuses
from support.small_source import edit_json, write_source

CAVEAT = "The model predicts nothing, and its weights were not compared with the source's."


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("strict")
    run("convert", write_source(folder / "small"), "--quant", "Q8_0", "--quant", "Q4_0", "--out", folder)
    return folder


def failures(built, file):
    report = run_json("validate", file, "--source", built / "small", expect=1)
    return {check["name"]: check["summary"] for check in report["checks"] if check["status"] == "failed"}


def test_without_torch_a_model_that_predicts_nothing_is_called_that(source, bare_machine):
    output = run("build", source, "--quant", "Q8_0", "--out", "out").stdout
    card = Path("out/README.md").read_text()
    assert CAVEAT in output.strip().splitlines()[-1]
    assert CAVEAT in card.replace("\\", "").partition("## Which file")[0]
    assert "outputs were compared" not in card
    assert statuses(json.loads(Path("out/report.json").read_text()))["quality"] == "not_run"

    Path("capped.toml").write_text('source = "small"\nquants = ["Q4_0"]\n[quality]\nmax_kl = 0.0001\n')
    assert statuses(run_json("build", "capped.toml", expect=1))["quality"] == "failed"


def test_with_torch_the_source_shows_that_it_is_untrained(source):
    output = run("build", source, "--quant", "Q8_0", "--out", "out").stdout
    assert "weights are random" in " ".join(output.split())
    assert CAVEAT not in output
    assert "outputs were compared" in Path("out/README.md").read_text()


def test_a_required_check_that_does_not_run_fails(built, bare_machine, tmp_path):
    validate = ("validate", built / "small-Q8_0.gguf", "--source", built / "small")
    assert statuses(run_json(*validate, "--require", "read_back"))["source_outputs"] == "not_run"
    report = run_json(*validate, "--require", "source_outputs", "--require", "infill", expect=1)
    assert [statuses(report)[name] for name in ("source_outputs", "infill")] == ["failed", "failed"]
    assert "source_outputs" in run(*validate, "--require", "source_output", expect=2).stderr

    build = ("build", built / "small", "--quant", "Q8_0", "--out", tmp_path)
    run(*build, "--require", "source_outputs", expect=1)
    assert not list(tmp_path.glob("*.gguf"))
    run(*build)
    run(*build, "--require", "source_outputs", expect=1)
    assert (
        "both required and waived" in run(*build, "--require", "source_outputs", *UNPROVED, expect=2).stderr
    )


def test_publishing_measures_deeper_than_building_unless_the_recipe_says(source, bare_machine):
    def depth(report):
        [figures] = [check["figures"] for check in report["checks"] if check["name"] == "quality"]
        assert list(figures["by_text"]) == ["prose", "code", "chat", "other languages"]
        assert 0 < figures["kl_standard_error"] < figures["kl"] < figures["kl_p99"]
        return figures["tokens"]

    quant, to = ("--quant", "Q4_0"), (*UNPROVED, "--to")
    assert depth(run_json("build", source, *quant)) == 256
    assert depth(run_json("publish", source, *quant, *to, "deep")["report"]) >= 8192
    Path("own.toml").write_text('source = "small"\n[quality]\ntokens = 1024\n')
    assert depth(run_json("publish", "own.toml", *quant, *to, "own")["report"]) == 1024
    assert depth(run_json("build", "own.toml", *quant, "--quality-tokens", 2048)) == 2048


@pytest.mark.parametrize(
    ("key", "value", "check"),
    [
        ("llama.rope.scaling.attn_factor", f32(0.5), "hyperparameters"),
        ("llama.rope.dimension_count_swa", u32(8), "hyperparameters"),
        (id_key("mask"), u32(70), "vocab_entries"),
        ("tokenizer.ggml.suppress_tokens", i32([70]), "generation_defaults"),
        ("general.sampling.top_p", f32(0.1), "generation_defaults"),
    ],
)
def test_a_key_that_the_source_does_not_give_fails_and_is_repaired(
    built, key, value, check, tmp_path, bare_machine
):
    file = tmp_path / "small-Q8_0.gguf"
    file.write_bytes(rewritten(built / file.name, {key: value}))
    found = failures(built, file)
    assert (list(found), key in found[check]) == ([check], True)
    run("repair", file, "--source", built / "small", "--out", tmp_path / "repaired")
    run("validate", tmp_path / "repaired" / file.name, "--source", built / "small")


def test_keys_that_llama_cpp_never_reads_pass(built, tmp_path, bare_machine):
    file, unread = (
        tmp_path / "small-Q8_0.gguf",
        {"llama.ssm.state_size": u32(9), "studio.note": string("Hi."), id_key("pad"): u32(70)},
    )
    file.write_bytes(rewritten(built / file.name, unread))
    run("validate", file, "--source", built / "small")


@pytest.mark.parametrize("label", [None, u32(7)], ids=["named", "named and labelled"])
def test_a_small_quant_that_poses_as_a_large_one_fails(built, label, tmp_path, bare_machine):
    file = tmp_path / "small-Q8_0.gguf"
    file.write_bytes(rewritten(built / "small-Q4_0.gguf", {"general.file_type": label} if label else {}))
    assert "Q8_0, but its layers are mostly Q4_0" in failures(built, file)["file_type"]


def test_the_reason_for_not_chatting_is_the_failed_check(built, tmp_path, bare_machine):
    other = write_source(tmp_path / "small", seed=1)
    report = run_json("validate", built / "small-Q8_0.gguf", "--source", other, expect=1)
    [stops] = [check for check in report["checks"] if check["name"] == "chat_stops"]
    assert stops["summary"] == "Every file failed an earlier check: read_back."


def test_suppressed_tokens_are_the_sources_in_both_directions_and_never_a_stop(tmp_path, bare_machine):
    source, file = write_source(tmp_path / "small"), tmp_path / "small-Q8_0.gguf"
    edit_json(source / "generation_config.json", suppress_tokens=[70, 71])
    run("build", source, "--quant", "Q8_0", "--out", tmp_path / "out")
    for lacking in (None, i32([70])):
        file.write_bytes(rewritten(tmp_path / "out" / file.name, {"tokenizer.ggml.suppress_tokens": lacking}))
        assert list(failures(tmp_path, file)) == ["generation_defaults"]
    run("repair", file, "--source", source, "--out", tmp_path / "repaired")
    run("validate", tmp_path / "repaired" / file.name, "--source", source)
    edit_json(source / "generation_config.json", suppress_tokens=[2])
    assert "must end" in run("build", source, "--quant", "Q8_0", "--out", tmp_path / "never", expect=1).output

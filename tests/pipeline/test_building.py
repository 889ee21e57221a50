import json
import os
import re
import resource
import shutil
import signal
import subprocess
import time
from types import SimpleNamespace

import psutil
import pytest

from ggufpress import pipeline
from ggufpress.formats.header_reader import read_header
from support.press import GGUFPRESS, PLAIN, contents, run, run_json, start, statuses
from support.small_source import edit_json, write_source

FILES = {
    "small-imatrix.gguf",
    "Modelfile",
    "README.md",
    "manifest.json",
    "report.json",
    "report.html",
    "quality.svg",
    "small-Q8_0.gguf",
    "small-Q4_K_M.gguf",
}


def test_a_build_from_the_hub_from_first_run_to_nothing_to_do(hub, source, bare_machine, tmp_path):
    duplicates = {"pytorch_model.bin": b"x", "tf_model.h5": b"x", "onnx/model.onnx": b"x"}
    hub.put("lab/small", contents(source) | duplicates)
    commit, out = hub.repos["lab/small"].head, tmp_path / "dist" / "small"

    report = run_json("build", "https://huggingface.co/lab/small")
    assert report["passed"]
    assert (statuses(report)["source_outputs"], statuses(report)["chat_server"]) == ("not_run", "not_run")
    assert contents(out).keys() == FILES
    assert report == json.loads((out / "report.json").read_text())
    assert not hub.requests(r"\.(bin|h5|onnx)$")
    assert hub.requests("resolve") == hub.requests(f"resolve/{commit}/")
    assert "weights were not compared" in (out / "README.md").read_text()
    assert not any(str(tmp_path).encode() in data for data in contents(out).values())

    header = read_header(out / "small-Q8_0.gguf")
    described = (
        "general.name",
        "general.license",
        "general.base_model.0.repo_url",
        "ggufpress.source.commit",
    )
    assert [header.get(key) for key in described] == [
        "small",
        "mit",
        "https://huggingface.co/lab/small",
        commit,
    ]
    assert (header.get("general.sampling.top_k"), header.get("general.sampling.temp")) == (
        20,
        pytest.approx(0.6),
    )

    before = {path: path.stat().st_ctime_ns for path in out.iterdir()}
    assert run("build", "lab/small").stderr == "Nothing to do: dist/small is up to date.\n"
    assert {path: path.stat().st_ctime_ns for path in out.iterdir()} == before


def test_a_vocabulary_that_fails_is_refused_before_any_weight_is_fetched_and_the_last_build_stays(
    hub, source, bare_machine, tmp_path
):
    hub.put("lab/small", source)
    run("convert", "lab/small", "--out", "out")
    good = contents(tmp_path / "out")
    hub.put("lab/small", write_source(source, seed=1))
    hub.log.clear()
    (tmp_path / "wrong.toml").write_text('source = "lab/small"\n[tokenizer]\npre = "qwen2"\n')

    result = run("build", "wrong.toml", "--out", "out", expect=1)
    assert re.search(r"text +'.{1,3}'\n +source +\[.*\n +llama.cpp +\[.*\n +likely cause", result.stderr)
    assert sum(size for _, size in hub.requests("safetensors")) < 5000
    after = contents(tmp_path / "out")
    assert not json.loads(after.pop("failed/report.json"))["passed"]
    assert after.pop("failed/report.html")
    assert after == good


def test_convert_leaves_files_without_a_verdict_and_build_gates_them_in_place(
    source, bare_machine, tmp_path, capfd
):
    manifest = run_json("convert", source, "--quant", "q8_0")
    path = tmp_path / "dist" / "small" / "small-Q8_0.gguf"
    assert [file["verdict"] for file in manifest["files"] if file["quant"]] == [None]
    inode = path.stat().st_ino
    assert pipeline.build(source, quants=["Q8_0"]).files == (path.name,)
    assert path.stat().st_ino == inode
    assert capfd.readouterr() == ("", "")


def test_other_quants_are_kept_current_and_foreign_files_always(source, tmp_path):
    out = tmp_path / "dist" / "small"
    run("convert", source, "--quant", "Q8_0")
    run("convert", source, "--quant", "F16")
    assert {path.name for path in out.glob("*.gguf")} == {"small-Q8_0.gguf", "small-F16.gguf"}
    assert "another --out" in run("convert", source, "--vocab-only", expect=2).stderr
    (out / "small-Q4_0.gguf").write_text("mine")
    assert "--adopt" in run("convert", source, "--quant", "Q4_0", expect=2).stderr
    write_source(source, seed=1)
    assert "F16, Q8_0: the weights changed" in run("convert", source, "--quant", "F16").stderr
    assert "Removed small-Q8_0.gguf" in run("convert", source, "--quant", "F16", "--prune").stderr
    assert {path.name for path in out.glob("*.gguf")} == {"small-Q4_0.gguf", "small-F16.gguf"}


def test_a_vocabulary_needs_only_tokenizer_files(source, bare_machine, tmp_path):
    (source / "config.json").unlink()
    (source / "model.safetensors").unlink()
    report = run_json("build", source, "--vocab-only")
    assert {statuses(report)[name] for name in ("source_outputs", "loads", "read_back")} == {"not_run"}
    assert read_header(tmp_path / "dist" / "small" / "small-vocab.gguf").tensors == ()
    assert "cannot be published" in run("publish", source, "--vocab-only", "--to", "x", expect=2).stderr


def test_check_reads_no_weight_and_its_sizes_are_exact(hub, source, bare_machine, tmp_path):
    hub.put("lab/small", source)
    forecast = run_json("check", "lab/small", "--split-size", "100k")
    assert sum(size for _, size in hub.requests("safetensors")) < 5000
    assert forecast["download"] == (source / "model.safetensors").stat().st_size
    assert "torch is not installed" in forecast["planned_checks"]["source_outputs"]
    run("convert", "lab/small", "--split-size", "100k", "--out", "out")
    assert forecast["files"] == {
        path.name: path.stat().st_size for path in (tmp_path / "out").glob("*Q*.gguf")
    }
    assert forecast["calibration_seconds"] > run_json("check", "lab/small", PLAIN)["calibration_seconds"] == 0
    assert max(forecast["files"].values()) <= 100_000


def test_a_disk_that_is_too_small_stops_the_build_before_it_writes(source, monkeypatch, tmp_path):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    assert "1.0 kB is free" in run("convert", source, "--out", "out", expect=4).stderr
    assert not (tmp_path / "out").exists()


def test_a_write_that_fails_leaves_the_last_build_whole(source, tmp_path):
    run("convert", source, "--quant", "Q8_0", "--out", "out")
    good = contents(tmp_path / "out")
    result = subprocess.run(
        [GGUFPRESS, "convert", write_source(source, seed=1), "--quant", "F32", "--out", "out"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, 400_000)),
        capture_output=True,
        text=True,
    )
    assert (result.returncode, "Traceback" in result.stderr) == (4, False), result.stderr
    assert "File too large" in result.stderr
    assert contents(tmp_path / "out") == good


def test_interruptions_leave_the_last_build_whole_and_no_process_behind(source, tmp_path):
    out = tmp_path / "out"
    run("convert", source, "--out", out)
    good = contents(out)
    write_source(source, seed=1)
    for stage, sign in [
        ("Reading the config", signal.SIGKILL),
        ("Proving chats", signal.SIGINT),
        ("Proving the mapping", signal.SIGKILL),
    ]:
        with start("build", source, "--out", out) as command:
            next(line for line in command.stderr if line.startswith(stage))
            while not (family := psutil.Process(command.pid).children(recursive=True)):
                time.sleep(0.01)
            os.kill(command.pid, sign)
            assert "Traceback" not in command.stderr.read()
        assert command.returncode == (130 if sign == signal.SIGINT else -sign)
        alive = psutil.wait_procs(family, timeout=10)[1]
        assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)
        assert {name: data for name, data in contents(out).items() if "/" not in name} == good
    assert (out / ".ggufpress").exists()
    assert "Nothing to do" in run("convert", write_source(source), "--out", out).stderr
    assert not (out / ".ggufpress").exists()


@pytest.mark.parametrize(
    ("arguments", "code", "said"),
    [
        (["--quant", "Q4KM"], 2, "Did you mean Q4_K_M?"),
        (["--waive", "token_id:why"], 2, "Did you mean token_ids?"),
        (["--waive", "token_ids"], 2, "needs a reason"),
        (["--split-size", "big"], 2, "split_size"),
        (["--revision", "main"], 2, "has no revisions"),
        (["--corpus", "none.txt"], 2, "none.txt is not a file"),
        (["--imatrix", "a", "--calibration", "b"], 2, "not both"),
        (["--out", "small/config.json/x"], 4, "Not a directory"),
    ],
)
def test_wrong_options_are_named(source, arguments, code, said):
    assert said in run("build", source, *arguments, expect=code).stderr


def test_an_error_is_one_json_document_too(source):
    edit_json(source / "config.json", model_type="newest", architectures=["NewestForCausalLM"])
    error = run_json("build", source, expect=3)["error"]
    assert "runtime add latest" in error["advice"]


def test_the_api_refuses_a_mistyped_keyword(source):
    with pytest.raises(pipeline.UsageError, match="Did you mean quants"):
        pipeline.build(source, quant=["Q8_0"])


def test_a_sibling_gets_the_verdict_on_its_vocabulary_and_a_changed_one_does_not(
    source, bare_machine, monkeypatch
):
    monkeypatch.setenv("GGUFPRESS_CACHE", str(source.parent / "cache"))

    def proved_anew(folder, *options):
        result = run("build", folder, "--quant", "Q8_0", "--json", *options)
        checks = [check for check in json.loads(result.stdout)["checks"] if check["name"] == "token_ids"]
        return "Proving the vocabulary" in result.stderr, checks

    was_proved, checks = proved_anew(source)
    sibling = write_source(source.parent / "sibling", seed=1)
    assert was_proved and proved_anew(sibling) == (False, checks)
    assert proved_anew(sibling, "--seed", 1)[0]
    tokenizer = json.loads((sibling / "tokenizer.json").read_text())
    edit_json(
        sibling / "tokenizer.json", model=tokenizer["model"] | {"merges": tokenizer["model"]["merges"][:-1]}
    )
    assert proved_anew(sibling)[0]

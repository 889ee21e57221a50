"""A verdict on tensors follows their hash through a new header, and through nothing else."""

import shutil
from pathlib import Path

import pytest

from ggufpress.pipeline.release import reuse
from ggufpress.pipeline.release.carried import CARRIED
from support.press import run_json, statuses
from support.small_source import TEMPLATE, edit_json

OF_TENSORS = {"source_rows", "source_outputs", "loads", "read_back", "quality"}
NEW_TEMPLATE = ("--chat-template", "t.jinja")


@pytest.fixture(autouse=True)
def _template(source):
    Path("t.jinja").write_text("Be brief. " + TEMPLATE)


def carried(report):
    return {check["name"] for check in report["checks"] if check["summary"].endswith(CARRIED)}


def test_a_new_template_on_a_new_machine_downloads_no_weights_and_reads_none_back(hub, source):
    hub.put("lab/small", source)
    Path("r.toml").write_text('source = "lab/small"\nimatrix.sampled_tokens = 256\nquality.tokens = 64')
    command = ("publish", "r.toml", "--to", "hf://me/out")
    assert not carried(run_json(*command)["report"])
    for folder in ("dist", "hub-cache"):
        shutil.rmtree(folder)
    report = run_json(*command, *NEW_TEMPLATE)["report"]
    assert carried(report) == OF_TENSORS and statuses(report)["chat_server"] == "passed"
    assert not list(Path("hub-cache").rglob("*.safetensors"))
    assert b"Be brief." in hub.read("me/out", "small-Q4_K_M.gguf")


def test_a_tensor_that_is_copied_wrongly_is_read_back(source, monkeypatch):
    run_json("build", source, "--quant", "Q8_0")
    read = reuse._read
    monkeypatch.setattr(reuse, "_read", lambda *arguments: bytes(34) + read(*arguments)[34:])
    report = run_json("build", source, "--quant", "Q8_0", *NEW_TEMPLATE, expect=1)
    assert statuses(report)["read_back"] == "failed"


@pytest.mark.parametrize("change", ["config", "tokens", "depth"])
def test_nothing_is_carried_past_any_other_change(source, change):
    run_json("build", source, "--quant", "Q8_0")
    if change == "config":
        edit_json(source / "config.json", rope_theta=100.0)
    if change == "tokens":
        path = source / "tokenizer.json"
        path.write_text(path.read_text().replace("<|im_start|>", "<|im_begin|>"))
    deeper = ("--quality-tokens", 512) if change == "depth" else ()
    assert not carried(run_json("build", source, "--quant", "Q8_0", *NEW_TEMPLATE, *deeper))

"""An owner's repositories, as llama.cpp's own script and some accidents left them."""

import subprocess
import sys

import pytest

from ggufpress.formats.header import f32, string
from ggufpress.formats.header_reader import READ_AHEAD, read_header
from support.parts import MINILM, hub_folder, llama_cpp_tree
from support.press import contents, retyped, rewritten, run, run_json, tensor_bytes
from support.small_source import write_source

CARD = "---\r\nbase_model: {}\r\n---\r\n# Made by hand\r\n"
NORMAL = 1
NO_PRE = {"tokenizer.ggml.pre": None}
WRONG_ROPE = {"llama.rope.freq_base": f32(10000)}
FAULTS = {
    "no-pre": NO_PRE,
    "stale-template": {"tokenizer.chat_template": lambda template: template.replace("assistant", "bot")},
    "normal-marker": retyped(1, NORMAL),
    "wrong-rope": WRONG_ROPE,
}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("made")
    source = write_source(folder / "small")
    run("convert", source, "--quant", "Q8_0", "--out", folder / "whole")
    run("convert", source, "--quant", "Q8_0", "--out", folder / "split", "--split-size", "80k")
    return source, folder / "whole" / "small-Q8_0.gguf", sorted((folder / "split").glob("*.gguf"))


@pytest.fixture(scope="module")
def scripts_minilm(tmp_path_factory):
    path = tmp_path_factory.mktemp("script") / "minilm-f16.gguf"
    script = llama_cpp_tree() / "convert_hf_to_gguf.py"
    subprocess.run(
        [sys.executable, script, hub_folder(MINILM), "--outfile", path], check=True, capture_output=True
    )
    return path, hub_folder(MINILM)


@pytest.fixture
def owner(hub, made, bare_machine, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GGUFPRESS_CACHE", str(tmp_path / "cache"))
    hub.put("lab/small", made[0])

    def put(name, files, base="lab/small"):
        hub.put(f"old/{name}", {"README.md": CARD.format(base), **files})

    return put


def advice(*arguments, expect):
    files = run_json("audit", *arguments, expect=expect)["files"]
    return {file["path"].removeprefix("hf://old/"): file["advice"] for file in files}


def test_audit_advises_repair_fixes_and_a_second_audit_says_leave(hub, owner, made):
    _, good, shards = made
    owner(
        "faulty",
        {f"{name}.gguf": rewritten(good, keys) for name, keys in FAULTS.items()}
        | {"good.gguf": good.read_bytes()},
    )
    owner(
        "split",
        {f"Q8/{p.name}": p.read_bytes() for p in shards}
        | {f"Q8/{shards[0].name}": rewritten(shards[0], NO_PRE)},
    )
    owner(
        "past-repair",
        {
            "missing-tensor.gguf": rewritten(good, without_last_tensor=True),
            "tainted-imatrix-Q8_0.gguf": rewritten(
                good, WRONG_ROPE | {"quantize.imatrix.file": string("m.dat")}
            ),
            "truncated.gguf": good.read_bytes()[:-500],
            "mmproj.gguf": rewritten(good, {"general.architecture": string("clip")}),
        },
    )
    owner("orphan", {"x.gguf": good.read_bytes()}, base="lab/deleted")
    repairable = [*(f"faulty/{name}.gguf" for name in FAULTS), f"split/Q8/{shards[0].name}"]
    lost = [f"past-repair/{name}.gguf" for name in ("missing-tensor", "tainted-imatrix-Q8_0", "truncated")]
    expected = {"faulty/good.gguf": "leave", "orphan/x.gguf": "unknown", **dict.fromkeys(lost, "reconvert")}

    first = advice("hf://old", expect=1)
    assert first == expected | dict.fromkeys(repairable, "repair")
    order = list(first)
    assert (
        order.index("faulty/wrong-rope.gguf")
        < order.index("faulty/stale-template.gguf")
        < order.index("faulty/good.gguf")
    )
    hub.log.clear()
    assert advice("hf://old", expect=1) == first
    assert not hub.requests(r"old/(faulty|split)/resolve/.*\.gguf")

    before = {name: dict(repo.files) for name, repo in hub.repos.items()}
    assert "tokenizer.ggml.pre" in run("repair", "hf://old/split", "--dry-run").stdout
    for name in ("old/faulty", "old/split"):
        result = run_json("repair", f"hf://{name}", "--publish")
        assert len(hub.repos[name].commits) == 2
        assert hub.read(name, "README.md").startswith(
            CARD.format("lab/small").encode() + b"\n<!-- ggufpress:begin"
        )
        assert "Nothing was written" in run("repair", f"hf://{name}", "--publish").stdout
    [proof] = [check for check in result["files"][0]["report"]["checks"] if check["name"] == "source_outputs"]
    assert (proof["status"], "not judged" in proof["summary"]) == ("not_run", True)
    run("repair", "hf://old/past-repair", "--publish", expect=1)

    changed = {
        f"{name[4:]}/{path}"
        for name, repo in hub.repos.items()
        for path, blob in repo.files.items()
        if before[name].get(path) != blob
    }
    assert changed == {*repairable, "faulty/README.md", "split/README.md"}
    assert all(hub.read("old/faulty", f"{name}.gguf").endswith(tensor_bytes(good)) for name in FAULTS)
    assert advice("hf://old", expect=1) == expected | dict.fromkeys(repairable, "leave")


def test_the_scripts_own_file_is_judged_from_its_header_and_a_shared_vocabulary_once(
    scripts_minilm, hub, owner
):
    path, source = scripts_minilm
    hub.put("lab/minilm", source)
    for name in ("one", "two"):
        owner(name, {"m.gguf": rewritten(path, {"general.name": string(name)})}, base="lab/minilm")
    result = run("audit", "hf://old")
    assert (result.stdout.count("leave"), result.stderr.count("Proving the vocabulary")) == (2, 1)
    assert (
        sum(size for _, size in hub.requests("old/one/.*gguf")) <= read_header(path).data_start + READ_AHEAD
    )
    assert sum(size for _, size in hub.requests("safetensors")) < READ_AHEAD


def test_one_file_is_repaired_into_another_folder_and_keeps_its_other_keys(owner, made, tmp_path):
    source, good, _ = made
    old = tmp_path / "my file.gguf"
    old.write_bytes(rewritten(good, NO_PRE | {"general.author": string("Someone")}))
    assert "--out DIR" in run("repair", old, "--source", source, expect=2).stderr
    assert "originals" in run("repair", old, "--source", source, "--out", tmp_path, expect=2).stderr
    run("repair", old, "--source", source, "--out", "repaired")
    assert contents(tmp_path / "repaired").keys() == {"my file.gguf"}
    new = tmp_path / "repaired" / "my file.gguf"
    assert (tensor_bytes(new), read_header(new).get("general.author")) == (tensor_bytes(good), "Someone")
    run("validate", new, "--source", source)


def test_a_folder_is_repaired_in_place_but_not_against_another_models_vocabulary(
    scripts_minilm, owner, made, tmp_path
):
    (folder := tmp_path / "models").mkdir()
    (folder / "a.gguf").write_bytes(rewritten(made[1], NO_PRE))
    before = contents(folder)
    assert "vocabulary" in run("repair", folder, "--source", scripts_minilm[1], "--publish", expect=3).stderr
    assert contents(folder) == before
    run("repair", folder, "--source", made[0], "--publish")
    assert contents(folder).keys() == {"a.gguf", "README.md"}
    assert set(advice(folder, "--source", made[0], expect=0).values()) == {"leave"}


@pytest.mark.parametrize(
    ("name", "card", "advice"),
    [
        ("Small Instruct", None, "unknown"),
        ("Small Instruct", CARD.format("lab/small"), "unknown"),
        ("Small Instruct", CARD.format("lab/other\r\nbase_model_relation: finetune"), "unknown"),
        ("Small", None, "leave"),
    ],
)
def test_a_base_model_is_taken_for_the_source_only_if_the_file_is_named_after_it(
    made, hub, tmp_path, name, card, advice
):
    """llama.cpp's converter copies base_model from the card of the model that it converts."""
    hub.put("lab/small", made[0])
    keys = {
        "general.name": string(name),
        "general.base_model.0.repo_url": string("https://huggingface.co/lab/small"),
    }
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs/model.gguf").write_bytes(rewritten(made[1], keys))
    if card:
        (tmp_path / "theirs/README.md").write_text(card)
    [row] = run_json("audit", tmp_path / "theirs")["files"]
    assert row["advice"] == advice and "lab/small" in run("audit", tmp_path / "theirs").stdout

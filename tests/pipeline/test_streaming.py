"""Publishing on a disk that holds neither the source nor a whole quant."""

import json
import signal
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from ggufpress.convert.quantize import sink
from support.press import PLAIN, UNPROVED, run, run_json, start, statuses
from support.seeing_models import ROWS, add_processor, seeing_model
from support.tiny_models import add_tokenizer, tiny_model
from tests.support.tiny_models import family_settings, randomized

SOURCE, REPO = "lab/deep", "me/deep"
ARGUMENTS = (
    SOURCE,
    "--quant",
    "Q8_0",
    "--quant",
    "Q4_K_M",
    "--split-size",
    "2M",
    PLAIN,
    "--to",
    f"hf://{REPO}",
    "--out",
    "out",
    "--waive=loads:The disk is small.",
)
UPLOADS = "PUT /lfs/|POST .*/v1/shards"


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """42 MB in files of 2 MB, as transformers saves them."""
    folder = tmp_path_factory.mktemp("deep")
    tiny_model(width=256, num_hidden_layers=14).save_pretrained(folder, max_shard_size="2MB")
    add_tokenizer(folder)
    return folder


@pytest.fixture
def size(checkpoint, hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    hub.put(SOURCE, checkpoint)
    return sum(path.stat().st_size for path in checkpoint.glob("*.safetensors"))


@contextmanager
def disk_used(*folders):
    """Gives a list that fills with measurements."""
    used, done = [], threading.Event()

    def measure():
        while not done.wait(0.005):
            with suppress(FileNotFoundError):
                files = [path for folder in folders for path in folder.rglob("*") if not path.is_dir()]
                used.append(sum(512 * path.lstat().st_blocks for path in files))

    meter = threading.Thread(target=measure)
    meter.start()
    try:
        yield used
    finally:
        done.set()
        meter.join()


def shards_on(hub):
    return {name: hub.read(REPO, name) for name in hub.repos[REPO].files if name.endswith(".gguf")}


def test_a_third_of_the_sources_size_gives_the_same_files_and_says_what_was_proved(
    hub, size, transport, tmp_path
):
    limit = size // 3
    forecast = run_json("check", *ARGUMENTS[:8], "--max-disk", limit)
    assert forecast["smallest_disk"] <= limit == forecast["disk"]
    assert "Will not run" in forecast["planned_checks"]["quality"]
    refusal = run("publish", *ARGUMENTS[:-1], "--max-disk", limit, expect=1).stderr
    assert "--waive loads:REASON" in refusal and not hub.requests(UPLOADS)
    with disk_used(tmp_path) as used:
        run("publish", *ARGUMENTS, "--max-disk", limit)
    assert limit / 2 < max(used) <= limit
    assert len(hub.requests("/commit/")) == 1
    assert not Path("out").exists()

    report = json.loads(hub.read(REPO, "report.json"))
    found = statuses(report)
    assert {found[name] for name in ("source_outputs", "source_rows", "hyperparameters", "read_back")} == {
        "passed"
    }
    assert (found["loads"], found["quality"]) == ("waived", "not_run")
    assert "one shard at a time" in " ".join(report["notes"])
    assert "Nothing to do" in run("publish", *ARGUMENTS, "--max-disk", limit).stderr

    if transport == "lfs":
        whole = run_json("build", *ARGUMENTS[:8], "--out", "whole", *UNPROVED)
        assert statuses(whole)["loads"] == "passed"
        assert shards_on(hub) == {path.name: path.read_bytes() for path in Path("whole").glob("*.gguf")}
        read_back = [
            [check for check in each["checks"] if check["name"] == "read_back"] for each in (report, whole)
        ]
        assert read_back[0] == read_back[1]

        shards = shards_on(hub)
        assert "there is disk now" in run("publish", *ARGUMENTS).stderr
        assert statuses(json.loads(hub.read(REPO, "report.json")))["loads"] == "passed"
        assert shards_on(hub) == shards


def test_a_bound_that_streaming_cannot_test_stops_the_publish(hub, size, bare_machine):
    Path("own.toml").write_text(f'source = "{SOURCE}"\nquality.max_kl = 0.001')
    options = (*ARGUMENTS[1:], "--max-disk", size // 3, *UNPROVED)
    assert "max_kl cannot be tested" in run("publish", "own.toml", *options, expect=1).stderr
    assert not hub.requests(UPLOADS)


def test_a_killed_run_goes_on_without_sending_a_shard_twice(hub, size, transport):
    arguments = ("publish", *ARGUMENTS, "--max-disk", size // 3, *UNPROVED)
    process = start(*arguments)
    hub.plant("/preupload/", skip=6, action=lambda: process.send_signal(signal.SIGKILL))
    assert process.wait() == -signal.SIGKILL, process.communicate()
    assert len(hub.requests(UPLOADS)) == 6 and not shards_on(hub)

    assert run(*arguments).stderr.count("was sent by an earlier run") == 6
    manifest = json.loads(hub.read(REPO, "manifest.json"))
    listed = {
        entry["name"]: entry["sha256"] for entry in manifest["files"] if entry["name"].endswith(".gguf")
    }
    assert listed == {name: hub.repos[REPO].files[name] for name in shards_on(hub)}
    assert len(hub.requests(UPLOADS)) == len(listed)


def test_a_projector_is_proved_within_the_smallest_disk(hub, tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = family_settings("qwen3_vl_text", 256) | {"model_type": "qwen3_vl_text", "num_hidden_layers": 12}
    model = seeing_model("qwen3_vl", text | {"vocab_size": ROWS, "eos_token_id": 2}, out_hidden_size=256)
    randomized(model, "qwen3_vl").save_pretrained(
        folder := tmp_path_factory.mktemp("seeing"), max_shard_size="2MB"
    )
    hub.put(SOURCE, add_processor(folder, "qwen3_vl"))
    forecast = run_json("check", *ARGUMENTS[:8])
    with disk_used(tmp_path) as used:
        report = run_json("publish", *ARGUMENTS, "--max-disk", forecast["smallest_disk"])["report"]
    assert max(used) <= forecast["smallest_disk"] < forecast["download"] / 2
    assert statuses(report)["projector_outputs"] == statuses(report)["projector_loads"] == "passed"


def test_shards_that_the_hub_has_dropped_are_sent_again(hub, size, bare_machine):
    arguments = ("publish", *ARGUMENTS, "--max-disk", size // 3, *UNPROVED)
    before = set(hub.blobs)
    hub.plant("/commit/", 403)
    run(*arguments, expect=4)
    for blob in hub.blobs.keys() - before - set(hub.repos[REPO].files.values()):
        del hub.blobs[blob]
    assert "may have dropped" in run(*arguments, expect=4).stderr
    assert "earlier run" not in run(*arguments).stderr
    assert shards_on(hub)


def test_a_damaged_shard_is_never_sent(hub, size, bare_machine, monkeypatch):
    finish = sink.Sink.finish

    def damaged(self):
        if "Q8_0-00003" in self.path.name:
            self.path.write_bytes(self.path.read_bytes()[:-34_000] + bytes(34_000))
        return finish(self)

    monkeypatch.setattr(sink.Sink, "finish", damaged)
    assert "read_back" in run("publish", *ARGUMENTS, "--max-disk", size // 3, *UNPROVED, expect=1).stderr
    assert 0 < len(hub.requests(UPLOADS)) < 6 and not hub.requests("/commit/")


@pytest.mark.parametrize(
    ("options", "status", "words"),
    [
        (("--require", "quality"), 1, "quality"),
        (("--split-size", "1G"), 2, "--split-size"),
        (("--rounding", "compensated"), 2, "smallest disk"),
    ],
)
def test_what_needs_a_whole_quant_is_refused_before_any_upload(
    hub, size, bare_machine, options, status, words
):
    arguments = (*ARGUMENTS, "--max-disk", size // 3, *UNPROVED, *options)
    assert words in run("publish", *arguments, expect=status).stderr
    assert not hub.requests(UPLOADS)


def test_a_calibrated_publish_stays_within_the_smallest_disk(size, tmp_path, bare_machine):
    arguments = (SOURCE, "--quant", "Q4_0", "--quality-tokens", 64)
    limit = run_json("check", *arguments)["smallest_disk"]
    with disk_used(tmp_path) as used:
        run("publish", *arguments, "--to", f"hf://{REPO}", "--max-disk", limit, *UNPROVED)
    assert limit / 2 < max(used) <= limit

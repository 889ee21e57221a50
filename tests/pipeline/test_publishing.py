import hashlib
import json
import os
import signal
import threading
import time
from contextlib import suppress

import pytest

from ggufpress import pipeline
from ggufpress.formats.report import GateError
from ggufpress.pipeline.stages.prove import prove_step
from support.loopback_hub import TOKEN
from support.press import PLAIN, UNPROVED, contents, run, run_json, start
from support.small_source import write_source

REPO = "me/small-GGUF"
THEIRS = b"---\r\nlicense: other\r\n---\r\n# My own words \xe2\x98\x95\r\n"


def publish(*arguments, expect=0):
    return run("publish", *arguments, *UNPROVED, expect=expect)


def is_whole(held):
    """Every file that the manifest lists is there, with its hash, and every GGUF has passed."""
    files = json.loads(held["manifest.json"])["files"]
    return all(hashlib.sha256(held[file["name"]]).hexdigest() == file["sha256"] for file in files) and all(
        file["verdict"]["passed"] for file in files if file["name"].endswith(".gguf")
    )


def on_hub(hub):
    return {name: hub.read(REPO, name) for name in hub.repos[REPO].files}


def test_a_folder_keeps_other_peoples_work_and_never_gets_a_file_that_changed_after_its_gate(
    source, bare_machine, tmp_path
):
    place, built = tmp_path / "shared place", tmp_path / "dist" / "small" / "small-Q8_0.gguf"
    place.mkdir()
    for name, data in {"README.md": THEIRS, "notes.txt": b"mine", "small-Q8_0.gguf": b"mine"}.items():
        (place / name).write_bytes(data)
    run("build", source, *UNPROVED)
    assert "--adopt" in publish(source, "--to", place, expect=2).stderr
    good = built.read_bytes()
    built.write_bytes(good[:-100] + bytes(100))

    said = publish(source, "--to", place, "--adopt").stderr
    assert "Q8_0: small-Q8_0.gguf has changed since its gate, so it is rebuilt." in said
    held = contents(place)
    assert is_whole(held)
    assert (held["small-Q8_0.gguf"], held["notes.txt"]) == (good, b"mine")
    assert held["README.md"].startswith(THEIRS)
    assert b"waived that: This test is about something else." in held["README.md"]

    (place / "README.md").write_bytes(held["README.md"] + b"A line below.\r\n")
    publish(source, "--to", place, "--quant", "Q8_0", "--prune")
    readme = (place / "README.md").read_bytes()
    assert (
        readme.startswith(THEIRS)
        and readme.endswith(b"end -->\nA line below.\r\n")
        and b"Q4_K_M" not in readme
    )

    other = write_source(tmp_path / "other")
    assert "holds a release of small" in publish(other, "--to", place, "--adopt", expect=2).stderr


def test_publishing_needs_the_proof_against_transformers(source, bare_machine, tmp_path):
    assert "reference" in run("publish", source, "--to", "there", expect=1).stderr
    assert not (tmp_path / "there").exists()


def test_write_access_and_consent_come_before_any_building(hub, source, bare_machine):
    hub.put("lab/small", source, gated=True)
    assert "--allow-public" in publish("lab/small", "--to", f"hf://{REPO}", expect=2).stderr
    assert REPO not in hub.repos
    hub.put(REPO, {"README.md": "x"}, writable=False)
    assert "denied access" in publish("lab/small", "--to", f"hf://{REPO}", "--allow-public", expect=4).stderr
    assert (
        "is public"
        in publish("lab/small", "--to", f"hf://{REPO}", "--private", "--allow-public", expect=4).stderr
    )
    assert not hub.requests("safetensors")


def test_shards_give_way_to_one_file_in_one_commit_and_a_pull_request_changes_nothing(
    hub, source, bare_machine
):
    hub.put("lab/small", source, private=True)
    arguments = ("lab/small", "--to", f"hf://{REPO}", "--quant", "Q8_0", "--private")
    said = publish(*arguments, "--split-size", "80k").output
    repo = hub.repos[REPO]
    assert repo.private and sum("-of-" in name for name in repo.files) > 1
    assert b"ollama run" not in hub.read(REPO, "README.md")
    hub.put(REPO, {"theirs.gguf": b"x"})
    head = repo.head
    assert "/discussions/1" in publish(*arguments, "--pr").stdout
    assert repo.head == head

    commits = len(repo.commits)
    said += publish(*arguments).output
    assert len(repo.commits) == commits + 1
    assert [name for name in repo.files if name.endswith(".gguf")] == ["small-Q8_0.gguf", "theirs.gguf"]
    assert f"ollama run hf.co/{REPO}:Q8_0".encode() in hub.read(REPO, "README.md")
    assert TOKEN not in said and not any(TOKEN.encode() in data for data in on_hub(hub).values())


def test_a_kill_at_each_stage_of_sending_leaves_a_whole_release(hub, source, tmp_path):
    arguments = ("publish", source, PLAIN, "--to", f"hf://{REPO}")
    hub.put(REPO, {"README.md": "old"})
    old = on_hub(hub)
    for request, options in [
        ("auth-check", {}),
        ("PUT /lfs", {"skip": 1}),
        ("/commit/", {}),
        ("/commit/", {"applied": True}),
    ]:
        assert on_hub(hub) == old
        with start(*arguments) as command:
            hub.plant(request, 500, action=lambda pid=command.pid: os.kill(pid, signal.SIGKILL), **options)
            command.communicate()
        assert command.returncode == -signal.SIGKILL
    with hub.lock:
        assert len(hub.requests("PUT /lfs")) == 3  # Two files, of which one was cut off once.
    assert "Nothing to do" in run(*arguments).stderr
    assert is_whole(on_hub(hub))
    assert len(hub.repos[REPO].commits) == 2


# Together the files must be larger than the logits of the proof.
OTHER_MIXES = [f"Q{bits}_K_{size}" for bits in (3, 4, 5) for size in "SML"] + [
    "Q6_K_L",
    "Q2_K",
    "Q2_K_L",
    "IQ4_NL",
    "IQ4_XS",
]


def test_batches_stay_within_the_smallest_disk_that_check_names(hub, source, bare_machine, tmp_path):
    quants = [
        word
        for quant in ("F32", "BF16", "F16", "Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0", "Q6_K", *OTHER_MIXES)
        for word in ("--quant", quant)
    ]
    quants.append(PLAIN)
    deep = run_json("check", source, *quants)["smallest_disk"]
    assert (
        "smallest disk that works"
        in publish(source, *quants, "--to", "place", "--max-disk", deep - 1, expect=2).stderr
    )
    quants += ["--quality-tokens", "256"]
    forecast = run_json("check", source, *quants)
    limit, peak, done = forecast["smallest_disk"], 0, threading.Event()
    assert limit < sum(forecast["files"].values())
    arguments = (source, *quants, "--to", f"hf://{REPO}", "--out", "out")
    assert "smallest disk that works" in publish(*arguments, "--max-disk", limit - 1, expect=2).stderr

    def measure():
        nonlocal peak
        while not done.wait(0.002):
            with suppress(FileNotFoundError):
                peak = max(
                    peak, sum(path.stat().st_size for path in (tmp_path / "out").rglob("*") if path.is_file())
                )

    meter = threading.Thread(target=measure)
    meter.start()
    try:
        publish(*arguments, "--max-disk", limit)
    finally:
        done.set()
        meter.join()
    assert max(forecast["files"].values()) <= peak <= limit
    assert is_whole(on_hub(hub)) and forecast["files"].keys() < on_hub(hub).keys()
    assert len(hub.requests("/commit/")) == 1
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("address", ["hf://only-owner", "s3://bucket/x", "dist/small", None])
def test_a_wrong_destination_is_named(source, address):
    with pytest.raises(pipeline.UsageError, match=r"destination|build folder"):
        pipeline.publish(source, address)


@pytest.mark.parametrize("passes", [True, False])
def test_a_quant_is_uploaded_once_during_its_gate_and_committed_only_after_it(
    hub, source, bare_machine, monkeypatch, passes
):
    def gate_that_waits_for_the_upload(work, model, step, written, report):
        [entry] = written.entries.values()
        deadline = time.monotonic() + 60
        while entry.sha256 not in hub.blobs and time.monotonic() < deadline:
            time.sleep(0.01)
        assert entry.sha256 in hub.blobs and entry.name not in hub.repos[REPO].files
        if not passes:
            raise GateError("The gate failed.")
        return prove_step(work, model, step, written, report)

    monkeypatch.setattr("ggufpress.pipeline.stages.run.prove_step", gate_that_waits_for_the_upload)
    publish(source, "--to", f"hf://{REPO}", "--quant", "Q8_0", expect=0 if passes else 1)
    assert ("small-Q8_0.gguf" in hub.repos[REPO].files) == passes
    assert len(hub.requests("^PUT")) == 1

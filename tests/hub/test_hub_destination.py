"""Whatever goes wrong, the branch holds the whole old release or the whole new one."""

import hashlib
import time
from random import Random
from types import SimpleNamespace

import pytest
from huggingface_hub.utils import _http

from ggufpress.core.errors import AccessError
from ggufpress.core.events import listening
from ggufpress.hub import client, files
from ggufpress.hub.hub_destination import HubDestination

REPO = "me/m-GGUF"
UPLOAD = "PUT /lfs|POST .*/xorbs/"
OLD = {"old.gguf": b"old", "manifest.json": b"old", "theirs.txt": b"theirs"}
QUANTS = {f"{name}.gguf": name.encode() * 1000 for name in "abc"}
NEW = QUANTS | {"manifest.json": b"new", "theirs.txt": b"theirs"}


@pytest.fixture
def send(hub, transport, tmp_path):
    hub.put(REPO, OLD)

    def send(**options):
        destination = HubDestination(REPO, **options)
        destination.prove_access()
        for name, data in QUANTS.items():
            (tmp_path / name).write_bytes(data)
            destination.stage(name, tmp_path / name, hashlib.sha256(data).hexdigest(), move=True)
        destination.stage_bytes("manifest.json", b"new")
        return destination.commit("Publish", {"old.gguf"} & destination.files.sizes.keys())

    return send


@pytest.fixture
def no_waits(monkeypatch):
    monkeypatch.setattr(_http.time, "sleep", lambda seconds: None)


def held(hub):
    return {name: hub.read(REPO, name) for name in hub.repos[REPO].files}


def commits(hub):
    return len(hub.repos[REPO].commits) - 1


def test_one_commit_adds_and_deletes_and_leaves_other_files(hub, send):
    assert send().endswith(hub.repos[REPO].head)
    assert (held(hub), commits(hub)) == (NEW, 1)


def test_after_a_failed_upload_a_rerun_sends_only_what_is_missing(hub, send, no_waits):
    hub.plant(UPLOAD, 500, skip=2, times=99)
    with pytest.raises(AccessError, match=r"upload of c\.gguf failed"):
        send()
    assert held(hub) == OLD
    hub.log.clear()
    hub.faults.clear()
    send()
    assert (held(hub), len(hub.requests(UPLOAD))) == (NEW, 1)


@pytest.mark.parametrize(
    ("request_line", "status", "options"),
    [
        ("/commit/", 429, {"headers": {"Retry-After": "0"}}),
        ("/commit/", 503, {"times": 2}),
        ("/commit/", 504, {"applied": True}),
        ("/preupload/", 502, {}),
        ("auth-check", 500, {}),
        (UPLOAD, 503, {"times": 2}),
        ("/shards", 503, {"times": 8}),
        ("xet-write-token", 429, {"times": 8}),
    ],
)
def test_a_passing_fault_ends_in_exactly_one_commit(hub, send, no_waits, request_line, status, options):
    hub.plant(request_line, status, **options)
    send()
    assert (held(hub), commits(hub)) == (NEW, 1)


def test_a_commit_that_stalls_is_not_doubled(hub, send, monkeypatch):
    monkeypatch.setenv("GGUFPRESS_HUB_TIMEOUT", "1")
    hub.plant("/commit/", action=lambda: time.sleep(2))
    send()
    while len(hub.requests("/commit/")) < 2:
        time.sleep(0.05)
    assert (held(hub), commits(hub)) == (NEW, 1)


def test_a_lasting_fault_leaves_the_old_release(hub, send):
    hub.plant("/commit/", 500, times=99)
    with pytest.raises(AccessError, match="HTTP 500"):
        send()
    assert held(hub) == OLD


def test_a_branch_that_moved_is_not_overwritten(hub, send):
    hub.plant("/commit/", action=lambda: hub.put(REPO, {"manifest.json": "someone else's"}))
    with pytest.raises(AccessError, match="moved"):
        send()
    assert held(hub) == OLD | {"manifest.json": b"someone else's"}


def test_a_file_that_the_server_would_ignore_stops_the_commit(hub, send):
    hub.put(REPO, {".gitignore": "b.gguf"})
    with pytest.raises(AccessError, match=r"would ignore b\.gguf"):
        send()
    assert held(hub) == OLD | {".gitignore": b"b.gguf"}


def test_the_listing_after_the_commit_is_compared_with_what_was_sent(hub, send):
    def swap():
        repo = hub.repos[REPO]
        repo.files["b.gguf"] = hub.store(b"something else")

    hub.plant("/revision/", action=swap)
    with pytest.raises(AccessError, match=r"does not hold what was sent: b\.gguf"):
        send()


def test_a_pull_request_is_opened_once_and_needs_no_write_access(hub, send):
    hub.repos[REPO].writable = False
    hub.plant("/commit/", 504, applied=True)
    assert send(pull_request=True) == send(pull_request=True) == f"{hub.url}/{REPO}/discussions/1"
    assert (held(hub), len(hub.repos[REPO].proposals)) == (OLD, 1)


def test_a_readable_repository_is_not_taken_for_a_writable_one(hub, send):
    hub.repos[REPO].writable = False
    with pytest.raises(AccessError, match="denied access"):
        HubDestination(REPO).prove_access()


def test_a_file_with_another_hash_is_not_uploaded(hub, send, tmp_path):
    (tmp_path / "x.gguf").write_bytes(b"tampered")
    with pytest.raises(AccessError, match="changed after its gate"):
        HubDestination(REPO).stage("x.gguf", tmp_path / "x.gguf", hashlib.sha256(b"gated").hexdigest())
    assert not hub.requests(UPLOAD)


def test_a_page_from_a_proxy_in_place_of_the_cards_check_is_a_passing_fault(hub, send):
    hub.plant("validate-yaml", 502, body=b"<html>Bad gateway</html>")
    destination = HubDestination(REPO)
    destination.stage_bytes("README.md", b"# Card")
    destination.commit("Publish")
    assert held(hub)["README.md"] == b"# Card"


def test_a_full_quota_is_given_in_the_hubs_words(hub, send):
    hub.plant("xet-write-token|objects/batch", 403, body={"error": "Storage quota exceeded"}, times=99)
    with pytest.raises(AccessError, match="Storage quota exceeded"):
        send()


@pytest.mark.parametrize("transport", ["xet"], indirect=True)
@pytest.mark.parametrize(("request_line", "seconds"), [("xet-write-token", 30), ("/xorbs/", 0.3)])
def test_a_rate_limit_is_waited_out(hub, send, monkeypatch, request_line, seconds):
    hub.plant(request_line, 429, headers={"Retry-After": "30"}, times=999)
    monkeypatch.setattr(
        client, "time", SimpleNamespace(sleep=lambda slept: slept == seconds and hub.faults.clear())
    )
    send()
    assert held(hub) == NEW


def test_a_download_counts_each_byte_once_and_fails_with_its_status(hub, transport, no_waits, monkeypatch):
    data = Random(0).randbytes(300_000)
    hub.put(REPO, {"a.gguf": data, "b.gguf": data[1:]})
    monkeypatch.setattr(files, "ANNOUNCE_FROM_BYTES", 0)
    repository, seen = files.open_repository(REPO), []
    with listening(seen.append):
        assert repository.fetch("a.gguf").read_bytes() == data
    assert sum(event.amount for event in seen if event.kind == "advance") == len(data)
    assert bool(hub.requests("/reconstructions/")) == (transport == "xet")
    hub.plant("GET .*(/resolve/|/data/)", 503, times=999)
    with pytest.raises(AccessError, match="HTTP 503"):
        repository.fetch("b.gguf")


def test_under_a_new_header_xet_sends_little_of_a_file_again(hub, transport):
    hub.put(REPO, OLD)
    tensors = Random(1).randbytes(4 << 20)
    for header in (b"old", b"a longer header"):
        hub.received, destination = 0, HubDestination(REPO)
        destination.stage_bytes("m.gguf", header + tensors)
        destination.commit("Publish")
    assert hub.read(REPO, "m.gguf") == header + tensors
    assert (hub.received < len(tensors) / 10) == (transport == "xet")

"""Whatever goes wrong, the branch holds the whole old release or the whole new one."""

import hashlib
import time

import pytest
from huggingface_hub.utils import _http

from ggufpress.core.errors import AccessError
from ggufpress.hub.hub_destination import HubDestination

REPO = "me/m-GGUF"
OLD = {"old.gguf": b"old", "manifest.json": b"old", "theirs.txt": b"theirs"}
QUANTS = {f"{name}.gguf": name.encode() * 1000 for name in "abc"}
NEW = QUANTS | {"manifest.json": b"new", "theirs.txt": b"theirs"}


@pytest.fixture
def send(hub, tmp_path):
    hub.put(REPO, OLD)

    def send(**options):
        destination = HubDestination(REPO, **options)
        destination.prove_access()
        for name, data in QUANTS.items():
            (tmp_path / name).write_bytes(data)
            destination.stage(name, tmp_path / name, hashlib.sha256(data).hexdigest(), spent=True)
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
    hub.plant("PUT /lfs", 500, skip=2, times=6)
    with pytest.raises(AccessError, match=r"upload of c\.gguf failed"):
        send()
    assert held(hub) == OLD
    hub.log.clear()
    send()
    assert (held(hub), len(hub.requests("PUT /lfs"))) == (NEW, 1)


@pytest.mark.parametrize(
    ("request_line", "status", "options"),
    [
        ("/commit/", 429, {"headers": {"Retry-After": "0"}}),
        ("/commit/", 503, {"times": 2}),
        ("/commit/", 504, {"applied": True}),
        ("/preupload/", 502, {}),
        ("auth-check", 500, {}),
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
    assert not hub.requests("PUT")

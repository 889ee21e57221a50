import hashlib
import socket
import time

import pytest
from huggingface_hub import constants

from ggufpress.core.errors import AccessError, SourceError
from ggufpress.formats.source_card import read_source_card
from ggufpress.hub import client
from ggufpress.hub.files import open_repository
from ggufpress.hub.listing import gguf_repositories, matching_models

WEIGHTS = bytes(range(256)) * 100


def test_ranges_and_hashes_need_no_download_and_files_come_from_the_resolved_commit(hub):
    hub.put("lab/m", {"model.safetensors": WEIGHTS, "config.json": "old"})
    files = open_repository("lab/m")
    hub.put("lab/m", {"config.json": "new"})
    assert files.read("model.safetensors", 300, 4) == WEIGHTS[300:304]
    assert files.digest("model.safetensors") == hashlib.sha256(WEIGHTS).hexdigest()
    assert sum(size for _, size in hub.requests("safetensors")) == 4
    assert files.read("config.json") == b"old"


def test_a_damaged_download_is_not_kept(hub):
    hub.put("lab/m", {"model.safetensors": WEIGHTS})
    blob = hub.repos["lab/m"].files["model.safetensors"]
    hub.blobs[blob] = WEIGHTS[::-1]
    with pytest.raises(AccessError, match="arrived damaged"):
        open_repository("lab/m").fetch("model.safetensors")
    hub.blobs[blob] = WEIGHTS
    assert open_repository("lab/m").fetch("model.safetensors").read_bytes() == WEIGHTS


def test_gated_missing_and_unreachable_each_have_their_own_message(hub, monkeypatch):
    hub.put("lab/gated", {"config.json": "{}"}, gated=True, locked=True)
    with pytest.raises(AccessError, match=r"lab/gated is gated\.\nAsk for access"):
        open_repository("lab/gated").read("config.json")
    with pytest.raises(AccessError, match="is gated"):
        open_repository("lab/gated").read("config.json", 0, 1)
    with pytest.raises(AccessError, match="lab/none was not found"):
        open_repository("lab/none")
    with pytest.raises(SourceError, match="no such revision"):
        open_repository("lab/gated", "v9")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{unused.getsockname()[1]}")
        with pytest.raises(AccessError, match="unreachable"):
            open_repository("lab/gated")


def test_a_rate_limit_is_waited_out_for_as_long_as_it_says(hub, monkeypatch):
    waits = []
    monkeypatch.setattr(client.time, "sleep", waits.append)
    hub.put("lab/m", {"a": "1"})
    hub.plant("GET /api/models/lab/m$", 429, headers={"RateLimit": '"api";r=0;t=37'})
    assert list(open_repository("lab/m").sizes) == ["a"]
    assert [int(wait) for wait in waits] == [37]


def test_a_stalled_request_times_out_and_is_sent_again(hub, monkeypatch):
    monkeypatch.setenv("GGUFPRESS_HUB_TIMEOUT", "0.5")
    hub.put("lab/m", {"a": "1"})
    hub.plant("GET /api/models/lab/m$", 404, action=lambda: time.sleep(5))
    assert list(open_repository("lab/m").sizes) == ["a"]


def test_listings_follow_pages_and_tell_sources_from_quants(hub):
    for name in ("Big-1", "big-2", "big-3", "small-1", "big-4"):
        hub.put(f"lab/{name}", {"config.json": "{}"})
    hub.put("lab/big-quants", {"x.gguf": "x"})
    hub.plant("cursor=2", 429, headers={"Retry-After": "0"})
    assert matching_models("lab", "big-*", with_private=False) == [
        "lab/Big-1",
        "lab/big-2",
        "lab/big-3",
        "lab/big-4",
    ]
    assert gguf_repositories("lab") == ["lab/big-quants"]


def test_front_matter_is_read_as_text(hub):
    hub.put("lab/m", {"README.md": "\ufeff---\r\nlicense: mit\r\nlanguage:\r\n- no\r\n- en\r\n---\r\n# Hi"})
    card = read_source_card(open_repository("lab/m"))
    assert (card.license, card.language) == ("mit", ("no", "en"))


def test_files_arrive_side_by_side_and_a_reader_gets_its_own_files_bytes_or_error(hub):
    names = [f"{number}.safetensors" for number in range(6)]
    hub.put("lab/m", {name: WEIGHTS + name.encode() for name in names})
    files = open_repository("lab/m")
    hub.blobs[hub.repos["lab/m"].files[names[5]]] = WEIGHTS + b"x.safetensors"
    files.start_fetching(names)
    assert [files.read(name, len(WEIGHTS), 1) for name in names[:5]] == [b"0", b"1", b"2", b"3", b"4"]
    assert all(len(hub.requests(f"GET .*{name}")) == 1 for name in names[:5])
    with pytest.raises(AccessError, match="arrived damaged"):
        files.read(names[5], len(WEIGHTS), 1)

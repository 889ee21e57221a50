"""`runtime add`, against a server on loopback that is laid out as llama.cpp's releases on GitHub are."""

import gzip
import hashlib
import io
import json
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from ggufpress.core.errors import UsageError
from ggufpress.formats.runtime_names import PINNED_TAG
from ggufpress.pipeline.commands.set_up import set_up
from ggufpress.runtime import install, releases
from ggufpress.runtime.install import added_folder, find_runtime
from support.parts import llama_cpp_tree
from support.press import run, run_json, statuses


def archive(top, paths):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w:gz", compresslevel=1) as files:
        for name, path in paths.items():
            files.add(path, f"{top}/{name}")
    return data.getvalue()


@pytest.fixture(scope="module")
def archives():
    wanted = ("include", "ggml/include", "convert_hf_to_gguf.py", "README.md")
    programs = archive(
        "llama-b8000", {path.name: path for path in find_runtime("pin").library.parent.iterdir()}
    )
    return programs, archive("ggml-org-llama.cpp-abc1234", {name: llama_cpp_tree() / name for name in wanted})


@pytest.fixture
def github(archives, monkeypatch, tmp_path):
    pages = {}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            page = pages.get(self.path)
            self.send_response(200 if page else 404)
            self.end_headers()
            self.wfile.write(page if isinstance(page, bytes) else json.dumps(page).encode())

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    url = f"http://127.0.0.1:{server.server_port}"
    programs = {
        "name": releases._archive_name({"tag_name": "b8000"}),
        "browser_download_url": f"{url}/programs",
    }
    programs["digest"] = f"sha256:{hashlib.sha256(archives[0]).hexdigest()}"
    build = {"tag_name": "b8000", "assets": [programs], "tarball_url": f"{url}/source"}
    version = {
        "tag_name": "v1.2.0",
        "assets": [{"name": "nightly-tag.txt", "browser_download_url": f"{url}/tag"}],
    }
    pages |= {"/programs": archives[0], "/source": archives[1], "/tag": b"b8000\n"}
    pages[releases.RELEASES] = [version, {"tag_name": "b8001", "assets": []}, build]
    pages |= {f"{releases.RELEASES}/tags/{each['tag_name']}": each for each in pages[releases.RELEASES]}
    monkeypatch.setenv(releases.API_VARIABLE, url)
    monkeypatch.setenv("GGUFPRESS_CACHE", str(tmp_path / "cache"))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield pages
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("tag", ["b8000", "latest", "v1.2.0"])
def test_a_release_is_added_with_its_headers_and_converter(github, tag):
    [added] = run_json("runtime", "add", tag)["runtimes"]
    assert (added["runtime"], added["converter"]) == ("b8000", True)
    assert added in run_json("runtime")["runtimes"]
    assert not (added_folder("b8000") / "source" / "README.md").exists()


def test_an_added_release_builds_and_needs_no_network_again(github, source, bare_machine):
    run("runtime", "add", "b8000")
    github.clear()
    run("runtime", "add", "b8000")
    report = run_json("build", source, "--runtime", "b8000", "--quant", "Q8_0")
    assert (report["runtime"], statuses(report)["loads"]) == (find_runtime("b8000").name, "passed")


def test_a_recipes_release_is_fetched_when_it_is_needed(github, source, bare_machine):
    (source.parent / "r.toml").write_text('source = "small"\nquants = ["Q8_0"]\nruntime = "b8000"')
    assert run_json("build", "r.toml")["runtime"] == find_runtime("b8000").name


def test_an_archive_with_another_digest_leaves_nothing(github):
    github["/programs"] += b"\0"
    assert "its release gives sha256:" in run("runtime", "add", "b8000", expect=4).stderr
    assert not list(added_folder("").glob("*"))


def test_the_hash_of_each_archive_is_recorded(github, archives):
    run("runtime", "add", "b8000")
    recorded = json.loads((added_folder("b8000") / "archives.json").read_text())
    assert list(recorded.values()) == [hashlib.sha256(data).hexdigest() for data in archives]


@pytest.mark.parametrize("damage", ["a flipped bit", "a flipped checksum", "a cut end"])
def test_a_damaged_source_archive_leaves_nothing(github, damage):
    # Stored without compression, a flipped bit still unpacks: only the checksum shows it.
    data = bytearray(gzip.compress(gzip.decompress(github["/source"]), compresslevel=0))
    if damage == "a cut end":
        del data[-4:]
    else:
        data[data.index(b"import argparse") if damage == "a flipped bit" else -6] ^= 1
    github["/source"] = bytes(data)
    assert "source.tar.gz arrived damaged" in run("runtime", "add", "b8000", expect=4).stderr
    assert not list(added_folder("").glob("*"))


@pytest.mark.parametrize(
    ("tag", "code", "cause"), [("b7", 4, "404"), ("b8001", 2, "no .tar.gz"), ("main", 2, "not a tag")]
)
def test_a_tag_without_an_archive_is_explained(github, tag, code, cause):
    assert cause in run("runtime", "add", tag, expect=code).stderr


@pytest.fixture
def pins_release(github, archives, monkeypatch):
    """The pin's own build stands for the release of its commit, on a machine without a compiler."""
    name = releases._archive_name({"tag_name": PINNED_TAG})
    release = github[f"{releases.RELEASES}/tags/b8000"]
    assets = [{**release["assets"][0], "name": name}]
    github[f"{releases.RELEASES}/tags/{PINNED_TAG}"] = {"tag_name": PINNED_TAG, "assets": assets}
    monkeypatch.setitem(releases.RECORDED_SHA256, name, hashlib.sha256(archives[0]).hexdigest())
    monkeypatch.setenv("CXX", "no-such-compiler")
    return assets[0]


def test_the_pins_release_needs_no_compiler_and_stands_in_for_the_package(pins_release, source, monkeypatch):
    set_up(None, may_fetch=True)
    monkeypatch.setattr(install, "find_spec", lambda _: None)
    pin = find_runtime("pin")
    assert {pin.library.parent, pin.server.parent, pin.tree.parent} == {added_folder(PINNED_TAG)}
    assert (pin.llama_headers / "llama.h").read_bytes() == (llama_cpp_tree() / "include/llama.h").read_bytes()
    found = statuses(run_json("build", source, "--quant", "Q8_0"))
    assert (found["loads"], found["chat_server"]) == ("passed", "passed")


def test_a_replaced_release_is_refused_although_github_vouches_for_it(pins_release, github):
    github["/programs"] += b"\0"
    pins_release["digest"] = f"sha256:{hashlib.sha256(github['/programs']).hexdigest()}"
    with pytest.raises(releases.WrongArchiveError, match="ggufpress has recorded"):
        set_up(None, may_fetch=True)
    assert not list(added_folder("").glob("*"))


def test_a_release_out_of_reach_is_compiled(pins_release, github):
    github.clear()
    with pytest.raises(UsageError, match="no-such-compiler"):
        set_up(None, may_fetch=True)

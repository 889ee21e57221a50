import hashlib
import os
import subprocess
import sys

import pytest

from ggufpress.core import digests, documents
from ggufpress.core.documents import read_json
from ggufpress.core.errors import SCRATCH_PREFIX, SourceError
from ggufpress.core.files import scratch_folder
from ggufpress.core.source import FolderFiles


def test_scratch_of_a_dead_run_is_cleared_and_that_of_a_live_one_stays(tmp_path):
    with subprocess.Popen([sys.executable, "-c", ""]) as ended:
        left = tmp_path / f"{SCRATCH_PREFIX}{ended.pid}-x"
    left.mkdir()
    with scratch_folder(tmp_path) as live, scratch_folder(tmp_path):
        assert live.exists()
        assert not left.exists()
    assert list(tmp_path.iterdir()) == []


def test_a_remembered_hash_lapses_even_if_the_time_is_set_back(tmp_path, monkeypatch):
    monkeypatch.setenv("GGUFPRESS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(digests, "REMEMBER_FROM_BYTES", 0)
    path = tmp_path / "file"
    path.write_bytes(b"old")
    digests.remember_digests({path: "remembered"})
    assert digests.file_digest(path) == "remembered"
    before = path.stat()
    path.write_bytes(b"new")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert digests.file_digest(path) == hashlib.sha256(b"new").hexdigest()


@pytest.mark.parametrize("name", ["../secret", "/etc/passwd", "sub/../../secret"])
def test_a_name_cannot_leave_its_folder(tmp_path, name):
    (tmp_path / "secret").write_text("x")
    (tmp_path / "model" / "sub").mkdir(parents=True)
    with pytest.raises(SourceError, match="has no file"):
        FolderFiles(tmp_path / "model").read(name)


def test_json_with_a_byte_order_mark_and_crlf_reads_as_clean(tmp_path):
    (tmp_path / "c.json").write_bytes(b'\xef\xbb\xbf{\r\n"a": 1\r\n}\r\n\r\n')
    assert read_json(FolderFiles(tmp_path), "c.json") == {"a": 1}


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"[" * 100_000, "nested too deeply"),
        (b'{"a": 1,}', "not valid JSON.*line 1"),
        ("{}".encode("utf-16"), "not UTF-8"),
        (b"[]", "no JSON object"),
        (b"version https://git-lfs.github.com/spec/v1\n", "LFS pointer"),
        (b" " * 200_001, "the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_json_is_refused_with_its_name_and_cause(tmp_path, monkeypatch, data, cause):
    monkeypatch.setattr(documents, "MAX_DOCUMENT_BYTES", 200_000)
    (tmp_path / "c.json").write_bytes(data)
    with pytest.raises(SourceError, match=f"c.json .*{cause}"):
        read_json(FolderFiles(tmp_path), "c.json")

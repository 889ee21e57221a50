import signal
import subprocess
import sys
import threading

import pytest

from ggufpress.core.events import listening
from ggufpress.hub.folder_destination import open_folder

OLD = {"a.gguf": "old", "gone.gguf": "old", "manifest.json": "old", "theirs.txt": "theirs"}
NEW = {"a.gguf": "new", "z.gguf": "new", "manifest.json": "new", "theirs.txt": "theirs"}
KILLED_AT_RENAME = """
import itertools, os, pathlib, signal, sys
from ggufpress.hub.folder_destination import open_folder

renames = itertools.count()
def watch(event, _):
    if event == "os.rename" and next(renames) == int(sys.argv[2]):
        os.kill(os.getpid(), signal.SIGKILL)

with open_folder(pathlib.Path(sys.argv[1])) as folder:
    for name in ("manifest.json", "a.gguf", "z.gguf"):
        folder.stage_bytes(name, b"new")
    sys.addaudithook(watch)
    folder.commit("", ["gone.gguf"])
"""


def held(folder):
    return {path.name: path.read_text() for path in folder.iterdir() if path.is_file()}


@pytest.mark.parametrize(("rename", "expected"), [(0, OLD), (1, NEW), (2, NEW), (3, NEW)])
def test_a_kill_at_any_rename_is_undone_or_completed_by_the_next_run(tmp_path, rename, expected):
    for name, text in OLD.items():
        (tmp_path / name).write_text(text)
    killed = subprocess.run([sys.executable, "-c", KILLED_AT_RENAME, tmp_path, str(rename)])
    assert killed.returncode == -signal.SIGKILL
    assert held(tmp_path)["manifest.json"] == "old"
    with open_folder(tmp_path) as folder:
        assert folder.files.sizes.keys() == expected.keys()
    assert held(tmp_path) == expected
    assert not any(path.is_dir() for path in tmp_path.iterdir())


def test_a_second_run_waits_and_then_sees_the_first_ones_release(tmp_path):
    waiting, seen = threading.Event(), []

    def second():
        with listening(lambda event: waiting.set()), open_folder(tmp_path) as folder:
            seen.extend(folder.files.sizes)

    with open_folder(tmp_path) as folder:
        folder.stage_bytes("first.gguf", b"x")
        thread = threading.Thread(target=second)
        thread.start()
        assert waiting.wait(30)
        folder.commit("")
    thread.join()
    assert seen == ["first.gguf"]

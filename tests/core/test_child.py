import ctypes
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from huggingface_hub import get_token

from ggufpress.core.child import Child, ChildFailed
from ggufpress.core.documents import parse_json
from ggufpress.core.errors import SourceError


def test_a_crash_is_an_error_and_the_next_call_gets_a_new_process():
    with Child("the probe") as child:
        first = child.call(os.getpid)
        with pytest.raises(ChildFailed, match=r"the probe crashed \(SIGSEGV\)"):
            child.call(ctypes.string_at, 0)
        assert child.call(os.getpid) not in (first, os.getpid())


def test_a_call_past_its_time_is_ended():
    with Child("the sleeper") as child:
        pid = child.call(os.getpid)
        with pytest.raises(ChildFailed, match=r"did not finish in 0\.2 s"):
            child.call_within(0.2, time.sleep, 60)
    assert not psutil.pid_exists(pid)


@pytest.mark.parametrize("untrusted", [False, True])
def test_our_errors_keep_their_kind(untrusted):
    with (
        Child("reader", untrusted=untrusted) as child,
        pytest.raises(SourceError, match=r"x\.json is not valid JSON"),
    ):
        child.call(parse_json, "{", "x.json")


def test_a_child_finds_no_hub_token(tmp_path, monkeypatch):
    (tmp_path / "token").write_text("hf_stored")
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    monkeypatch.setenv("HF_TOKEN", "hf_given")
    monkeypatch.setenv("HUGGING_FACE_HUB_TOKEN", "hf_older")
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "true")
    with Child("class", untrusted=True) as child:
        assert child.call(get_token) is None
        assert child.call(os.getenv, "TOKENIZERS_PARALLELISM") == "true"


def test_a_child_does_not_import_from_the_working_folder(tmp_path, monkeypatch):
    (tmp_path / "difflib.py").write_text("open('ran', 'w')")
    monkeypatch.chdir(tmp_path)
    with Child("any") as child:
        assert child.call(Path.cwd) == tmp_path
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "doing",
    [
        "child.call(os.system, 'sleep 60')",
        "child.call(os.spawnlp, os.P_NOWAIT, 'sleep', 'sleep', '60'); signal.pause()",
    ],
    ids=["busy", "idle"],
)
def test_a_child_and_its_own_children_end_with_a_killed_parent(doing):
    script = (
        "import os, signal; from ggufpress.core.child import Child; child = Child('x');"
        f"print(child.call(os.getpid), flush=True); {doing}"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        child = psutil.Process(int(parent.stdout.readline()))
        while not child.children():
            time.sleep(0.01)
        family = [child, *child.children(recursive=True)]
        parent.send_signal(signal.SIGKILL)
    _, alive = psutil.wait_procs(family, timeout=5)
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []


def test_calls_in_a_row_give_their_arrays_in_order_and_leaving_early_mixes_nothing_up():
    sizes = [(3,), (1 << 20,), (0,), (70_000,)]
    with Child("numpy") as child:
        found = list(child.call_each(np.arange, sizes))
        assert all(np.array_equal(rows, np.arange(*size)) for rows, size in zip(found, sizes, strict=True))
        assert all(rows.flags.writeable for rows in found)
        results = child.call_each(np.arange, sizes)
        next(results)
        results.close()
        assert child.call(abs, -2) == 2

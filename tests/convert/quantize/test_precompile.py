"""Kernels are compiled beside other work, once."""

import psutil
import pytest

from ggufpress.convert.quantize.precompile import compiling_meanwhile
from ggufpress.core.events import listening


def steps_of(wanted):
    events = []
    with listening(events.append), compiling_meanwhile(wanted):
        pass
    return [event.text for event in events if event.kind == "start"]


def test_a_child_leaves_the_machine_code_and_is_not_started_again(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    assert steps_of([("Q8_0", False), ("F32", False)]) == ["Compiling kernels, once"]
    assert list(tmp_path.rglob("*q8_0*.nbc"))
    assert steps_of([("Q8_0", False)]) == []


def test_a_failed_download_ends_the_child(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    before = set(psutil.Process().children())
    with pytest.raises(KeyError), compiling_meanwhile([("IQ3_S", True), ("Q4_K", True)]):
        raise KeyError
    assert set(psutil.Process().children()) <= before

"""What other systems than Linux need."""

import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from ggufpress.core.child import Child, ChildFailed


def test_a_child_is_stopped_at_its_memory_without_a_limit_of_the_systems():
    with (
        Child("The template", memory=100 << 20) as child,
        pytest.raises(ChildFailed, match="more than 100 MiB"),
    ):
        child.call_within(60, exec, "import time; held = b'x' * (300 << 20); time.sleep(50)", {})


def test_a_program_that_left_the_childs_group_ends_with_it():
    start = "__import__('subprocess').Popen(['sleep', '600'], start_new_session=True).pid"
    with Child("The server") as child:
        program = psutil.Process(child.call(eval, start, {}))
    with suppress(psutil.NoSuchProcess):
        while program.status() != psutil.STATUS_ZOMBIE:
            assert time.time() < program.create_time() + 30
            time.sleep(0.01)


def test_windows_gets_one_line_that_names_wsl():
    hidden = "import sys; sys.modules.update(fcntl=None, resource=None, pwd=None, termios=None)\n"
    as_windows = "from ggufpress.core import system; system.sys = type('', (), {'platform': 'win32'})\n"
    check = "from ggufpress.cli.main import main; main(['check', 'gpt2'])"
    done = subprocess.run([sys.executable, "-c", hidden + as_windows + check], capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n"), "WSL" in done.stderr) == (2, 1, True), done.stderr

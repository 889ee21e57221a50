import struct
import subprocess
import sys

import psutil
import pytest

from ggufpress.runtime.server import Refusal, running_server
from ggufpress.text.infill import infill_prompts
from ggufpress.validate.chat.stub import Stub
from support.chats import File, source_of, write_infill_source
from support.parts import program

HOLD = """
import pathlib, sys
from ggufpress.runtime.server import running_server
with running_server(sys.argv[1], pathlib.Path(sys.argv[2])):
    print("up", flush=True)
    input()
"""


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    folder = write_infill_source(tmp_path_factory.mktemp("infill"))
    return File.of(source_of(folder), folder)


@pytest.fixture(scope="module")
def stub(file):
    return Stub.write(file.folder / "stub.gguf", file.metadata).path


def servers(parent):
    return [process for process in parent.children(recursive=True) if "--model" in process.cmdline()]


def has_ended(process):
    """In a container, nothing may collect an orphan."""
    psutil.wait_procs([process], timeout=0.5)
    return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE


def test_it_listens_on_loopback_and_ends_with_its_block(stub):
    with pytest.raises(KeyError), running_server(program("llama-server"), stub) as server:
        [process] = servers(psutil.Process())
        assert {socket.laddr.ip for socket in process.net_connections()} == {"127.0.0.1"}
        assert isinstance(server.request("/apply-template", {"messages": 5}), Refusal)
        raise KeyError
    assert any(has_ended(process) for _ in range(20))


def test_it_ends_when_its_owner_is_killed(stub):
    command = [sys.executable, "-c", HOLD, program("llama-server"), stub]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        assert owner.stdout.readline() == b"up\n"
        [process] = servers(psutil.Process(owner.pid))
        owner.kill()
        assert any(has_ended(process) for _ in range(20))


def test_infill_adds_the_space_that_the_gate_calls_a_limit(file, stub, tmp_path):
    source = file.source
    with running_server(program("llama-server"), stub, "--slot-save-path", str(tmp_path)) as server:
        server.request("/infill", {"input_prefix": "x =", "input_suffix": "  y", "n_predict": 1})
        server.request("/slots/0?action=save", {"filename": "slot"})
    # A saved slot starts with a magic number, a version, the number of ids, and the ids.
    data = (tmp_path / "slot").read_bytes()
    used = list(struct.unpack_from(f"<{struct.unpack_from('<I', data, 8)[0]}i", data, 12))
    [right] = infill_prompts(source.tokenizer, source.roles.infill, [("x =", "  y")])
    assert used == [*right[:5], *source.ids("▁"), *right[5:]]

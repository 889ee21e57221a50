"""Starting ggufpress's child processes by a fork, from a server that has already done their imports.

The tests start over five thousand children, and nearly all of a child's life goes on importing numpy or
torch. A forked child is still a process of its own, with the environment, the folder and the pipes that
`Child` gives it. Commands that a test runs as programs, and tests marked `new_interpreters`, start theirs as
users do.
"""

import gc
import importlib
import os
import socket
import subprocess
import sys
import tempfile
import threading
import traceback
from multiprocessing import Pipe
from multiprocessing.connection import Connection

import psutil

from ggufpress.core.child import Child

PLAIN = ("ggufpress.core.child_main", "ggufpress.text.chat.sandbox", "ggufpress.text.chat.exploration")
LLAMA = (
    *(f"ggufpress.runtime.{name}" for name in ("model", "mixes", "keys", "importance", "sampling", "vision")),
    *(f"ggufpress.runtime.{name}" for name in ("server", "ollama", "vocab_child", "exact")),
    "tokenizers",
)
TORCH = ("transformers.models.llama.modeling_llama", "transformers.models.auto.modeling_auto", "peft")
IMPORTS = {
    "plain": PLAIN,
    "llama": LLAMA,
    "torch": (
        *TORCH,
        "sentence_transformers",
        "ggufpress.reference.prediction",
        "ggufpress.reference.answers",
    ),
    "tokenizer classes": ("transformers.models.auto.tokenization_auto",),
}

start_new_interpreter = Child._spawn
_servers = {}
_lock = threading.RLock()


def kind_of(child):
    """None if what it imports depends on its own environment, or if it starts too seldom to matter."""
    from ggufpress.text.engines.classes import OFFLINE

    if child.role == "The chat template":
        return "plain"
    if child.role in ("llama.cpp", "llama-server", "ollama", "Its regex"):
        return "llama"
    if child.role in ("torch's loader", "convert_hf_to_gguf.py"):
        return "torch"
    if child.role == "transformers" and child._env.items() >= OFFLINE.items():
        return "tokenizer classes"
    if child.role == "transformers" and child._env.get("HF_HUB_OFFLINE"):
        return "torch"
    return None


def start_by_fork(child, connection, codec):
    """In place of `Child._spawn`."""
    kind = kind_of(child)
    if not kind:
        return start_new_interpreter(child, connection, codec)
    with _lock:
        if kind not in _servers:
            _servers[kind] = Server(kind, child._env)
    return _servers[kind].fork(connection, child._log.fileno(), child._env, codec)


class Server:
    """It ends when this process does."""

    def __init__(self, kind, env):
        self.lock = threading.Lock()
        self.connection, theirs = Pipe()
        settings = {"OPENBLAS_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        with theirs:
            command = [sys.executable, "-P", __file__, kind, str(theirs.fileno())]
            self.process = subprocess.Popen(command, pass_fds=[theirs.fileno()], env=env | settings, cwd="/")
        self.socket = socket.socket(fileno=os.dup(self.connection.fileno()))

    def fork(self, connection, log, env, codec):
        stdin, lifeline = os.pipe()
        with self.lock:
            self.connection.send(("fork", env, os.getcwd(), codec))  # noqa: PTH109
            socket.send_fds(self.socket, [b"."], [connection, log, stdin])
            pid = self.connection.recv()
        os.close(stdin)
        return Forked(pid, self, lifeline)

    def wait(self, pid):
        with self.lock:
            self.connection.send(("wait", pid))
            return self.connection.recv()


class Forked(psutil.Process):
    """As much of `psutil.Popen` as `Child` uses."""

    def __init__(self, pid, server, lifeline):
        super().__init__(pid)
        self.server, self.lifeline, self.returncode = server, open(lifeline, "wb"), None  # noqa: SIM115, PTH123

    def wait(self):
        if self.returncode is None:
            self.returncode = self.server.wait(self.pid)
        return self.returncode

    def communicate(self):
        self.lifeline.close()
        self.wait()


def run_script_in_a_fork(command):
    """In place of the interpreter that would run llama.cpp's converter, and import torch again for that."""
    from ggufpress.runtime import script_driver

    with tempfile.TemporaryFile("w+") as log:
        child = os.fork()
        if not child:
            try:
                sys.stderr = log
                # The converter comes with a gguf package of its own.
                for name in [name for name in sys.modules if name.partition(".")[0] == "gguf"]:
                    del sys.modules[name]
                sys.dont_write_bytecode = True
                script_driver.main(*command[3:])
            except BaseException:
                if not isinstance(sys.exception(), SystemExit):
                    traceback.print_exc()
                log.flush()
                os._exit(1)
            os._exit(0)
        failed = os.waitpid(child, 0)[1]
        log.seek(0)
        return log.read().strip().rpartition("\n")[2] if failed else None


def serve(kind, connection):
    if kind == "tokenizer classes":
        sys.modules["torch"] = None
    for name in IMPORTS[kind]:
        importlib.import_module(name)
    if kind == "torch":
        fork_the_converter()
    from ggufpress.core import child_main

    gc.freeze()
    with socket.socket(fileno=os.dup(connection.fileno())) as own:
        while True:
            try:
                order, *arguments = connection.recv()
            except (EOFError, ConnectionError):
                return
            if order == "wait":
                connection.send(os.waitstatus_to_exitcode(os.waitpid(*arguments, 0)[1]))
                continue
            env, folder, codec = arguments
            theirs, log, stdin = descriptors = socket.recv_fds(own, 1, 3)[1]
            pid = os.fork()
            if not pid:
                os.setsid()
                own.close()
                connection.close()
                for source, target in ((stdin, 0), (log, 1), (log, 2)):
                    os.dup2(source, target)
                os.environ.clear()
                os.environ.update(env)
                os.chdir(folder)
                child_main.serve(Connection(theirs), codec)
            for descriptor in descriptors:
                os.close(descriptor)
            connection.send(pid)


def fork_the_converter():
    from ggufpress.runtime import script

    run_as_program = script._complaint

    def run(command):
        return run_script_in_a_fork(command) if command[0] == sys.executable else run_as_program(command)

    script._complaint = run


if __name__ == "__main__":
    serve(sys.argv[1], Connection(int(sys.argv[2])))
    os._exit(0)

"""Running `llama-server` on a loopback port, for llama.cpp's own template engine. Ollama is asked alike."""

import http.client
import json
import re
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Any

import psutil

from ..core.child import Child, ChildFailed
from .choice import current_runtime
from .install import server_environment

PROGRAM = "llama-server"
HOST = "127.0.0.1"
START_SECONDS = 120
REQUEST_SECONDS = 60
# For a request that runs a whole model, perhaps on a few cores.
MODEL_SECONDS = 1800
OPTIONS = ("--jinja", "--no-prefill-assistant", "--no-warmup", "--no-webui", "--parallel", "1", "-ngl", "0")


class ServerFailed(ChildFailed):
    """The server did not start, or it had `started` and stopped answering."""

    def __init__(self, cause: str, output: str = "", *, started: bool) -> None:
        super().__init__(cause, output=output)
        self.started = started


@dataclass(frozen=True)
class Refusal:
    """The server's answer to a request that it could not serve."""

    message: str

    @property
    def last_line(self) -> str:
        """The template engine gives its cause below an excerpt of the template."""
        return self.message.strip().rpartition("\n")[2][-200:]


@dataclass(frozen=True)
class Server:
    port: int
    program: str = PROGRAM

    def request(
        self, path: str, body: Mapping[str, Any] | None = None, seconds: int = REQUEST_SECONDS
    ) -> Any:
        """The JSON reply, or a `Refusal`. http.client is used because it never goes through a proxy."""
        connection = http.client.HTTPConnection(HOST, self.port, timeout=seconds)
        try:
            data = None if body is None else json.dumps(body)
            connection.request("POST" if data else "GET", path, data, {"Content-Type": "application/json"})
            response = connection.getresponse()
            reply = json.loads(response.read().decode(errors="replace"))
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise ServerFailed(f"{self.program} gave no answer to {path}: {error}", started=True) from None
        finally:
            connection.close()
        if response.status == HTTPStatus.OK:
            return reply
        return Refusal(str(reply["error"]["message"] if isinstance(reply["error"], dict) else reply["error"]))


def find_server() -> str | None:
    """The runtime's own, else the one on PATH."""
    own = current_runtime().server
    return str(own) if own else shutil.which(PROGRAM)


@contextmanager
def running_server(program: str, model: Path, *options: str) -> Iterator[Server]:
    """The server runs under a `Child`, whose process group ends with this block or this process."""
    address = ["--host", HOST, "--port", "0"]
    command = [str(Path(program).absolute()), "--model", model.name, *address, *OPTIONS, *options]
    environment = server_environment()
    with Child(PROGRAM) as child:
        try:
            port = child.call_within(
                START_SECONDS, start_server, command, model.parent, environment, "/health"
            )
        except ChildFailed as failure:
            raise ServerFailed(_reason(failure), failure.output, started=False) from None
        yield Server(port)


def _reason(failure: ChildFailed) -> str:
    """The first error in the log, without its time stamp. Later ones only say that the server gave up."""
    errors = re.findall(r"^(?:[\d.]+ E )?(.*(?:error|failed|unknown).*)$", failure.output, re.MULTILINE)
    # The template engine gives its cause below an excerpt of the template.
    errors[:0] = re.findall(r"^Error: (.+)$", failure.output, re.MULTILINE)
    if errors:
        return re.sub(r"(?<!\S)/\S*/", "", " ".join(errors[0].split()))
    return failure.cause


def start_server(command: Sequence[str], folder: Path, env: Mapping[str, str], health: str) -> int:
    """Runs in the child, and gives the port that the server chose once it is ready."""
    process = psutil.Popen(command, cwd=folder, env=env)
    while process.poll() is None:
        with suppress(psutil.Error, ServerFailed):
            # The program may be a script that starts the real one.
            sockets = [s for p in (process, *process.children(True)) for s in p.net_connections("tcp4")]
            for port in (s.laddr.port for s in sockets if s.status == psutil.CONN_LISTEN):
                if not isinstance(Server(port).request(health), Refusal):
                    return int(port)
        time.sleep(0.02)
    raise ChildFailed(f"{Path(command[0]).name} exited with status {process.returncode}.")

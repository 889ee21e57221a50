"""The program that a `Child` runs: answer calls until the parent goes away."""

import json
import os
import pickle
import resource
import signal
import sys
import threading
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from . import parent
from .errors import GgufpressError
from .processes import collect_garbage_rarely, end_descendants
from .replies import send_reply


def _end_with_parent(lifeline: int) -> None:
    os.read(lifeline, 1)  # Only the parent holds this pipe's other end.
    _end_group()


def _end_group() -> None:
    """A plain exit would leave behind any program that the child started."""
    end_descendants(os.getpid())
    os.killpg(0, signal.SIGKILL)


def _answer(request: bytes) -> tuple[str, Any]:
    try:
        function, args, kwargs = pickle.loads(request)
        return "result", function(*args, **kwargs)
    except GgufpressError as error:
        return type(error).__name__, [error.cause, error.advice]
    except OSError as error:
        return ("AccessError" if error.errno else "exception"), [
            str(error),
            "Check the disk and permissions.",
        ]
    except Exception as error:
        traceback.print_exc()
        return "exception", [f"{type(error).__name__}: {error}"]


def serve(connection: "Connection[Any, Any]", codec: str) -> None:
    collect_garbage_rarely()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.environ["GGML_NO_BACKTRACE"] = "1"  # ggml would attach a debugger when it aborts.
    threading.Thread(target=_end_with_parent, args=[os.dup(0)], daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def send(message: object) -> None:
        if codec == "json":
            connection.send_bytes(json.dumps(message).encode())
        else:
            send_reply(connection, message)

    def exchange(*question: object) -> Any:
        send((parent.QUESTION, question))
        return connection.recv()

    parent.exchange = exchange
    with suppress(EOFError, ConnectionError):
        while True:
            send(_answer(connection.recv_bytes()))
    _end_group()


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])), sys.argv[2])

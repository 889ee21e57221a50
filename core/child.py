"""Child processes for what may crash, hang or run untrusted code.

A child keeps its module state between calls, sees no credentials, and ends when its parent does,
even if the parent is killed.
"""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from multiprocessing import Pipe
from typing import Any, ParamSpec, Self, TypeVar, cast

import psutil

from . import errors
from .errors import GgufpressError
from .parent import QUESTION
from .processes import end_descendants
from .replies import receive_reply

P = ParamSpec("P")
R = TypeVar("R")

SECRET_NAMES = re.compile(r"(^|_)(TOKEN|SECRET|PASSWORD|CREDENTIALS?|API_KEY|ACCESS_KEY)(_|$)", re.IGNORECASE)
OUTPUT_TAIL_BYTES = 2000
WATCH_SECONDS = 0.02


class ChildFailed(GgufpressError):
    """The child crashed, timed out or raised. `output` is the end of what it printed."""

    exit_code = 3

    def __init__(self, cause: str, advice: str = "", output: str = "") -> None:
        super().__init__(cause, advice)
        self.output = output


def environment_without_secrets() -> dict[str, str]:
    kept = {name: value for name, value in os.environ.items() if not SECRET_NAMES.search(name)}
    # Without these, huggingface_hub would find the token that `hf auth login` stored.
    return kept | {"HF_TOKEN_PATH": os.devnull, "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}


class Child:
    """Calls module-level functions in another interpreter, which starts at once.

    `role` names the child in messages. An `untrusted` one replies in JSON, because unpickling its reply would
    run its code here. After a crash or a timeout, the next call gets a new process without the old state.
    A child is stopped when it is seen to hold more than `memory`, since macOS has no limit to set.
    `answer` is called here for each `ask_parent` in the child.
    """

    def __init__(
        self,
        role: str,
        *,
        untrusted: bool = False,
        env: Mapping[str, str] | None = None,
        memory: int | None = None,
        answer: Callable[..., object] | None = None,
    ) -> None:
        self.role = role
        self._memory = memory
        self._answer = answer
        self._untrusted = untrusted
        self._env = environment_without_secrets() | dict(env or {})
        self._start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def call(self, function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.call_within(None, function, *args, **kwargs)

    def call_within(
        self, seconds: float | None, function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs
    ) -> R:
        """A `GgufpressError` in the child is raised again here; anything else is `ChildFailed`."""
        self._send((function, args, kwargs))
        return cast(R, self._result(seconds))

    def call_each(self, function: Callable[..., R], arguments: Sequence[tuple[object, ...]]) -> Iterator[R]:
        """The child works on the next call while the caller has a result. Leaving early ends the child."""
        for number, args in enumerate(arguments):
            if not number:
                self._send((function, args, {}))
            result = self._result(None)
            if number + 1 == len(arguments):
                yield result
                return
            self._send((function, arguments[number + 1], {}))
            try:
                yield result
            except GeneratorExit:
                self.close()
                raise

    def _result(self, seconds: float | None) -> Any:
        kind, value = self._receive(seconds)
        while kind == QUESTION and self._answer:
            try:
                answer = self._answer(*value)
            except BaseException:
                self.close()  # It would wait for ever.
                raise
            self._send(answer)
            kind, value = self._receive(seconds)
        if kind == "result":
            return value
        error: Any = getattr(errors, kind, None)
        if isinstance(error, type) and issubclass(error, GgufpressError):
            raise error(*value)
        raise ChildFailed(f"{self.role} failed: {value[0]}", output=self._output())

    def close(self) -> None:
        if self._connection.closed:
            return
        if self._process.is_running():  # First, as the child ends once its connection does.
            end_descendants(self._process.pid)
        self._connection.close()
        with suppress(ProcessLookupError, PermissionError):  # The whole group has ended already.
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.communicate()
        self._log.close()

    def _send(self, message: object) -> None:
        if self._connection.closed:
            self._start()
        with suppress(ConnectionError):  # Waiting for the reply then tells how the child ended.
            self._connection.send(message)

    def _receive(self, seconds: float | None) -> Any:
        try:
            self._await_reply(seconds)
            if self._untrusted:
                return json.loads(self._connection.recv_bytes())
            return receive_reply(self._connection)
        except (EOFError, ConnectionError):
            code = int(self._process.wait() or 0)
            how = f"crashed ({signal.Signals(-code).name})" if code < 0 else f"exited with status {code}"
            raise self._failure(how) from None

    def _await_reply(self, seconds: float | None) -> None:
        start = time.monotonic()
        while not self._connection.poll(WATCH_SECONDS if self._memory else seconds):
            if seconds is not None and time.monotonic() - start >= seconds:
                raise self._failure(f"did not finish in {seconds:g} s")
            with suppress(psutil.Error):
                if self._memory and self._process.memory_info().rss > self._memory:
                    raise self._failure(f"needs more than {self._memory >> 20} MiB of memory")

    def _start(self) -> None:
        self._connection, theirs = Pipe()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - closed with the child
        with theirs:
            self._process = self._spawn(theirs.fileno(), "json" if self._untrusted else "pickle")

    def _spawn(self, connection: int, codec: str) -> psutil.Popen:
        return psutil.Popen(
            # -P: the working folder may be a checkpoint, whose files must not be importable.
            [sys.executable, "-P", "-m", f"{__package__}.child_main", str(connection), codec],
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=self._log,
            pass_fds=[connection],
            env=self._env,
            start_new_session=True,
        )

    def _output(self) -> str:
        start = max(0, os.fstat(self._log.fileno()).st_size - OUTPUT_TAIL_BYTES)
        return os.pread(self._log.fileno(), OUTPUT_TAIL_BYTES, start).decode(errors="replace").strip()

    def _failure(self, how: str) -> ChildFailed:
        output = self._output()
        self.close()
        last_line = output.rpartition("\n")[2]
        return ChildFailed(f"{self.role} {how}" + (f": {last_line}" if last_line else "."), output=output)

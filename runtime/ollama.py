"""Running Ollama with a home and a loopback port of its own. It pulls nothing, and does not call home."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..core.child import Child, ChildFailed
from ..core.digests import hash_file
from ..core.files import scratch_folder
from ..formats.ollama import MODELFILE
from .server import HOST, MODEL_SECONDS, START_SECONDS, Refusal, Server, start_server

PROGRAM, MODEL = "ollama", "judged"
KEPT_VARIABLES = ("PATH", "LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH", "TMPDIR")
FROM_LINES = re.compile(r"^[ \t]*FROM[ \t].*$", re.IGNORECASE | re.MULTILINE)


class NotCreated(ChildFailed):
    """`ollama create` refused the Modelfile, or a file that it names."""


@dataclass(frozen=True)
class Ollama:
    """`shown` is what /api/show says of the model."""

    server: Server
    version: str
    shown: Mapping[str, Any]
    options: Mapping[str, int]

    @property
    def has_renderer(self) -> bool:
        """For some architectures Ollama writes prompts in code, and ignores any template."""
        return "\nRENDERER " in self.shown.get("modelfile", "")

    def can(self, capability: str) -> bool:
        return capability in self.shown.get("capabilities", ())

    @property
    def parameters(self) -> list[tuple[str, str]]:
        """As Ollama has read them from the Modelfile. Texts are in Go's quotes."""
        return re.findall(r"^(\S+) +(.*)$", self.shown.get("parameters", ""), re.MULTILINE)

    def message(self, request: Mapping[str, Any], budget: int) -> Mapping[str, Any] | Refusal:
        """The answer to a request to /api/chat."""
        reply = self._ask("/api/chat", {**request, "options": {**self.options, "num_predict": budget}})
        return reply if isinstance(reply, Refusal) else dict(reply["message"])

    def prompt(self, request: Mapping[str, Any]) -> str | Refusal:
        """The text that a request to /api/chat becomes."""
        reply = self._ask("/api/chat", {**request, "_debug_render_only": True})
        if isinstance(reply, Refusal):
            return reply
        if "_debug_info" not in reply:
            raise ChildFailed(f"Ollama {self.version} is too old to show its prompts.")
        return str(reply["_debug_info"].get("rendered_template", ""))

    def prompt_tokens(self, request: Mapping[str, Any]) -> int | Refusal:
        reply = self._ask("/api/chat", request)
        if isinstance(reply, Refusal):
            return reply
        return int(reply.get("prompt_eval_count", 0))

    def ids(self, text: str) -> Sequence[int] | Refusal:
        """Ollama has no call for this, but it returns the ids of a prompt with its answer, without BOS."""
        reply = self._ask("/api/generate", {"prompt": text, "template": "{{ .Prompt }}"})
        if isinstance(reply, Refusal):
            return reply
        return list(reply.get("context", ()))

    def _ask(self, path: str, request: Mapping[str, Any]) -> Any:
        return self.server.request(
            path, {"model": MODEL, "stream": False, "options": self.options, **request}, MODEL_SECONDS
        )


@contextmanager
def running_ollama(
    ggufs: Sequence[Path], modelfile: str, scratch: Path, *, context: int, threads: int
) -> Iterator[Ollama]:
    """With `ggufs` in place of what the Modelfile's FROM lines name. A failure is `ChildFailed`."""
    program = str(Path(shutil.which(PROGRAM) or PROGRAM).absolute())
    with scratch_folder(scratch) as folder, Child(PROGRAM) as child:
        home = folder.absolute()
        env = {name: os.environ[name] for name in KEPT_VARIABLES if name in os.environ}
        env |= {"HOME": str(home), "OLLAMA_MODELS": str(home / "models"), "OLLAMA_HOST": f"{HOST}:0"}
        env |= {"OLLAMA_NO_CLOUD": "1", "OLLAMA_NOPRUNE": "1"}
        port = child.call_within(START_SECONDS, start_server, [program, "serve"], home, env, "/api/version")
        # Finding the blob there already, `ollama create` does not copy the file.
        (home / "models" / "blobs").mkdir(parents=True, exist_ok=True)
        modelfile = FROM_LINES.sub("", modelfile)
        for number, gguf in reversed(list(enumerate(ggufs))):
            for link in (home / "models" / "blobs" / f"sha256-{hash_file(gguf)}", home / f"{number}.gguf"):
                link.symlink_to(gguf.absolute())
            modelfile = f"FROM ./{number}.gguf\n{modelfile}"
        (home / MODELFILE).write_text(modelfile, encoding="utf-8")
        complaint = child.call(_create, program, home, env | {"OLLAMA_HOST": f"{HOST}:{port}"})
        if complaint:
            raise NotCreated(f"`ollama create` failed: {complaint}")
        server = Server(port, PROGRAM)
        shown = server.request("/api/show", {"model": MODEL})
        options = {
            "num_ctx": context,
            "num_predict": 1,
            "num_gpu": 0,
            "num_thread": threads,
            "temperature": 0,
            "repeat_penalty": 1,
            "use_mmap": True,
        }
        version = server.request("/api/version")["version"]
        yield Ollama(server, version, {} if isinstance(shown, Refusal) else shown, options)


def _create(program: str, home: Path, env: Mapping[str, str]) -> str | None:
    done = subprocess.run(
        [program, "create", MODEL], cwd=home, env=env, capture_output=True, errors="replace"
    )
    if done.returncode:
        return done.stderr.rpartition("Error:")[2].strip() or "it gave no reason"
    return None

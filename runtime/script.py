"""llama.cpp's conversion script, as a program to call."""

import shutil
import subprocess
import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ..core.child import Child
from ..core.digests import digest_of, hash_file
from ..core.errors import AccessError, SourceError, UsageError

SCRIPT = "convert_hf_to_gguf.py"
DRIVER = Path(__file__).with_name("script_driver.py")


@dataclass(frozen=True)
class Script:
    """`tree` is a llama.cpp source tree. `python` has the script's requirements; by default it is ours."""

    tree: Path
    python: Path | None = None

    @cached_property
    def version(self) -> str:
        """A hash of the script's code, since a tree need not be a git checkout, nor a clean one."""
        if not (self.tree / SCRIPT).is_file() or not (self.tree / "conversion").is_dir():
            raise UsageError(
                f"{self.tree} has no {SCRIPT} with a conversion folder beside it.",
                "Give --llama-cpp a recent source tree of llama.cpp.",
            )
        code = [
            self.tree / SCRIPT,
            *self.tree.glob("conversion/**/*.py"),
            *self.tree.glob("gguf-py/gguf/*.py"),
        ]
        return f"sha256:{digest_of({p.relative_to(self.tree).as_posix(): hash_file(p) for p in code})[:16]}"

    def run(self, checkpoint: Path, outfile: Path, *options: str, header_only: bool, has_mtp: bool) -> None:
        """With `header_only`, the script reads no tensor data."""
        python = shutil.which(self.python or sys.executable)
        if not python:
            raise UsageError(
                f"{self.python} is not a program.", "Give --llama-cpp-python a Python interpreter."
            )
        command = [str(Path(python).absolute()), "-B", str(DRIVER), str(self.tree.absolute())]
        command += [
            "header" if header_only else "whole",
            "mtp" if has_mtp else "no-mtp",
            str(checkpoint.absolute()),
            "--outfile",
            str(outfile.absolute()),
        ]
        # Offline and with an empty cache, a config cannot bring in code from another repository either.
        empty = str(checkpoint.absolute().with_name("no-cache"))
        sealed = {
            "HF_HUB_OFFLINE": "1",
            **dict.fromkeys(("HF_HOME", "HF_HUB_CACHE", "HF_MODULES_CACHE"), empty),
        }
        with Child(SCRIPT, env=sealed) as child:
            complaint = child.call(_complaint, [*command, *options])
        if complaint is None:
            return
        complaint = complaint.replace(f"{checkpoint.absolute()}/", "")
        if complaint.startswith(("ModuleNotFoundError", "ImportError")):
            raise UsageError(
                f"{python} cannot run {SCRIPT}: {complaint}",
                "Give --llama-cpp-python an interpreter that has the script's requirements.",
            )
        if complaint.startswith("OSError"):
            raise AccessError(
                f"{SCRIPT} failed: {complaint}", "Check the free space of the build folder's disk."
            )
        raise SourceError(
            f"llama.cpp's {SCRIPT} failed: {complaint}",
            "A newer llama.cpp may know this model: `ggufpress runtime add latest`.",
        )


def _complaint(command: list[str]) -> str | None:
    """The last line that a failed run printed."""
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace")
    if result.returncode:
        return result.stdout.strip().rpartition("\n")[2] or f"status {result.returncode}"
    return None

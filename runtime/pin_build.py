"""Compiling the pinned llama-cpp-python with libmtmd and llama-server in it, and installing that."""

import os
import re
import shutil
import subprocess
import sys
from collections import deque
from collections.abc import Sequence
from pathlib import Path

from llvmlite import binding

from ..core.cache import cache_folder
from ..core.digests import digest_of, hash_file
from ..core.errors import UsageError
from ..core.events import step
from ..core.files import scratch_folder
from .archives import PINNED_SOURCE_SHA256, download_pinned_source, unpack

HOOK = Path(__file__).with_suffix(".cmake")
# llama.cpp's own tools include libmtmd, so the package's switch for it stays off.
SWITCHES = {
    "LLAVA_BUILD": "OFF",
    "LLAMA_BUILD_TOOLS": "ON",
    "LLAMA_BUILD_SERVER": "ON",
    "LLAMA_USE_PREBUILT_UI": "OFF",
    "LLAMA_OPENSSL": "OFF",
}
PORTABLE = "-DGGML_NATIVE=OFF"
# As Ninja and make print it.
PROGRESS = re.compile(r"\s*\[ *(\d+)(?:/(\d+)|%)\]")
LINES_OF_A_FAILURE = 30


def install_pin() -> None:
    """The wheel is kept, so that each other environment on this machine gets it at once."""
    own_options = os.environ.get("CMAKE_ARGS", "")
    processor = "" if PORTABLE in own_options else binding.get_host_cpu_features().flatten()
    settings = digest_of(PINNED_SOURCE_SHA256, hash_file(HOOK), SWITCHES, own_options, processor)
    folder = cache_folder("wheels") / settings[:16]
    if not folder.is_dir():
        _compile(folder)
    [wheel] = folder.glob("*.whl")
    # The first call replaces a build of the same version that has no server.
    _pip("Installing llama.cpp", ["install", "--force-reinstall", "--no-deps", wheel])
    _pip("Installing what its package needs", ["install", wheel])


def _compile(folder: Path) -> None:
    compiler = (os.environ.get("CXX") or "c++").split()[0]
    if not shutil.which(compiler):
        raise UsageError(
            f"llama.cpp must be compiled, and no C++ compiler ({compiler}) was found.",
            "Install one (Debian: apt install g++; macOS: xcode-select --install), or set RUNTIME.",
        )
    with scratch_folder(folder.parent) as scratch:
        unpack(download_pinned_source(scratch), scratch / "source", lambda _: True)
        definitions = {**SWITCHES, "CMAKE_PROJECT_llama_cpp_INCLUDE": HOOK}
        options = [f"--config-settings=cmake.define.{name}={value}" for name, value in definitions.items()]
        options += ["--config-settings=build.targets=llama-server", "--config-settings=cmake.verbose=false"]
        command = ["wheel", "--verbose", "--no-deps", "--wheel-dir", str(scratch / "wheel"), *options]
        _pip("Compiling llama.cpp, once", [*command, scratch / "source"])
        if not folder.is_dir():  # Another run may have been quicker.
            (scratch / "wheel").rename(folder)


def _pip(title: str, arguments: Sequence[str | Path]) -> None:
    last_lines: deque[str] = deque(maxlen=LINES_OF_A_FAILURE)
    command = [sys.executable, "-m", "pip", *arguments]
    with (
        step(title, 100) as advance,
        subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
        ) as process,
    ):
        shown = 0
        for line in process.stdout or ():
            last_lines.append(line)
            found = PROGRESS.match(line)
            percent = 100 * int(found[1]) // int(found[2] or 100) if found else 0
            if percent > shown:
                advance(percent - shown)
                shown = percent
    if process.returncode:
        raise UsageError(
            f"{title} failed:\n{''.join(last_lines)}", "Fix that, or set RUNTIME to a llama.cpp of your own."
        )

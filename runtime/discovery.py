"""The builds of llama.cpp that are on this machine, in the usual places."""

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ..core.errors import UsageError
from ..formats.runtime_names import PIN, TAG
from .choice import places_in_environment
from .install import SERVER, Runtime, added_folder, find_runtime

HOMEBREW_PREFIXES = ("/opt/homebrew", "/usr/local", "/home/linuxbrew/.linuxbrew")


def installed_runtimes() -> dict[str, Runtime]:
    """By what --runtime takes for each."""
    found: dict[str, Runtime] = {}
    for place in _places():
        with suppress(UsageError):
            runtime = find_runtime(place)
            if all(runtime.library != other.library for other in found.values()):
                found[place] = runtime
    return found


def _places() -> Iterator[str]:
    yield PIN
    yield from sorted(folder.name for folder in added_folder("").glob("*") if TAG.fullmatch(folder.name))
    yield from places_in_environment()
    server = shutil.which(SERVER)
    if server:
        programs = Path(server).resolve().parent
        yield str(programs.parent if programs.name == "bin" else programs)
    yield from filter(None, [os.environ.get("CONDA_PREFIX")])
    yield from (f"{prefix}/opt/llama.cpp" for prefix in HOMEBREW_PREFIXES)

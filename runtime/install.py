"""The parts of one llama.cpp: the pin, an install prefix, a build tree or an unpacked release."""

import re
import subprocess
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path

from ..core.cache import cache_folder
from ..core.child import environment_without_secrets
from ..core.digests import digest_of, file_digest
from ..core.errors import UsageError
from ..formats.runtime_names import PIN, PINNED_TAG, TAG

SUFFIX = ".dylib" if sys.platform == "darwin" else ".so"
LIBRARY, GGML_LIBRARY, SERVER = f"libllama{SUFFIX}", f"libggml-base{SUFFIX}", "llama-server"
LIBRARY_FOLDERS = (".", "lib", "lib64", "bin", "build/bin")
# Where `ggufpress runtime add` puts a release's headers and converter.
SOURCE_FOLDER = "source"
# The package has this only if `make` compiled it.
PINNED_SERVER = SERVER
VERSION_SECONDS = 120


@dataclass(frozen=True)
class Runtime:
    """`place` is what --runtime takes for it. `tree` holds its converter."""

    place: str
    library: Path
    ggml_library: Path
    llama_headers: Path
    ggml_headers: Path
    server: Path | None = None
    tree: Path | None = None

    @cached_property
    def name(self) -> str:
        """As reports, manifests and cards give it: with no local path."""
        if self.place == PIN:
            from importlib.metadata import version

            return f"llama-cpp-python {version('llama-cpp-python')}"
        digest = digest_of(file_digest(self.library), file_digest(self.ggml_library))[:16]
        build = _build_tag(self.library.parent, self.server)
        if build:
            return f"llama.cpp {build} (libllama sha256:{digest})"
        return f"libllama sha256:{digest}"

    @property
    def backend_folders(self) -> list[Path]:
        """Where backends that are plug-ins may lie."""
        libraries = self.ggml_library.parent
        return [libraries, libraries / "ggml", libraries.parent / "libexec", libraries.parent / "bin"]


def added_folder(tag: str) -> Path:
    return cache_folder("runtimes") / tag


def find_runtime(place: str) -> Runtime:
    """`place` is `pin`, a tag that was added, or a folder."""
    if place == PIN:
        return _pinned()
    folder = (
        added_folder(place) if TAG.fullmatch(place) and not Path(place).is_dir() else Path(place).expanduser()
    )
    library = first_file(folder.resolve() / name / LIBRARY for name in LIBRARY_FOLDERS)
    if not library:
        if TAG.fullmatch(place):
            raise UsageError(f"llama.cpp {place} is not here.", f"Run `ggufpress runtime add {place}`.")
        raise UsageError(
            f"{place} holds no {LIBRARY}.",
            "Name an install prefix, an unpacked release, or a build with BUILD_SHARED_LIBS=ON.",
        )
    libraries = library.parent
    server = first_file([libraries / SERVER, libraries.parent / "bin" / SERVER])
    header = first_file(root / "include" / "llama.h" for root in _roots(libraries, server))
    if not header:
        tag = _build_tag(libraries, server) or "TAG"
        raise UsageError(
            f"{place} has no llama.h, and ggufpress reads a library's interface from its headers.",
            f"llama.cpp's release archives have none: `ggufpress runtime add {tag}` fetches them.",
        )
    root = header.parent.parent
    # Homebrew keeps ggml in a formula of its own, and its prefixes are Cellar/NAME/VERSION.
    ggml_roots = [root, root / "ggml", root.parent.parent.parent / "opt" / "ggml"]
    ggml_header = first_file(each / "include" / "ggml.h" for each in ggml_roots)
    ggml_library = first_file([libraries / GGML_LIBRARY, ggml_roots[-1] / "lib" / GGML_LIBRARY])
    if not ggml_header or not ggml_library:
        raise UsageError(f"{place} lacks ggml.h or {GGML_LIBRARY}.", "Install ggml into the same prefix.")
    tree = root if (root / "convert_hf_to_gguf.py").is_file() else None
    return Runtime(
        str(folder.resolve()), library, ggml_library, header.parent, ggml_header.parent, server, tree
    )


def server_version(program: Path | str) -> str:
    try:
        said = subprocess.run(
            [program, "--version"], capture_output=True, timeout=VERSION_SECONDS, env=server_environment()
        )
    except (OSError, subprocess.TimeoutExpired):
        return "unknown"
    found = re.search(r"version: (.+)", (said.stdout + said.stderr).decode(errors="replace"))
    return found[1].strip() if found else "unknown"


def server_environment() -> dict[str, str]:
    """The user's own settings for the server could swap the template, or ask for a key."""
    return {
        name: value for name, value in environment_without_secrets().items() if not name.startswith("LLAMA_")
    }


def _pinned() -> Runtime:
    """The package or else, as `make` may have fetched it, the release of the same commit."""
    spec = find_spec("llama_cpp")
    if not spec or not spec.origin:
        if added_folder(PINNED_TAG).is_dir():
            return find_runtime(str(added_folder(PINNED_TAG)))
        raise UsageError(
            "llama-cpp-python is not installed, and no other llama.cpp was chosen.",
            f"Run `ggufpress runtime add {PINNED_TAG}`, or pass --runtime DIR (with make: RUNTIME=DIR).",
        )
    package = Path(spec.origin).parent
    libraries, headers = package / "lib", package.parent / "include"
    server = first_file([libraries / PINNED_SERVER])
    return Runtime(PIN, libraries / LIBRARY, libraries / GGML_LIBRARY, headers, headers, server)


def _roots(libraries: Path, server: Path | None) -> Iterator[Path]:
    """The folders that may have this library's `include`, likeliest first."""
    settings = libraries.parent / "CMakeCache.txt"
    if settings.is_file():
        text = settings.read_text(errors="replace")
        yield from map(Path, re.findall(r"^llama\.cpp_SOURCE_DIR:\w+=(.+)", text, re.MULTILINE))
    yield libraries / SOURCE_FOLDER
    # A release that was unpacked into some prefix has nothing to do with that prefix's headers.
    if libraries.name in LIBRARY_FOLDERS:
        yield libraries.parent
    tag = _build_tag(libraries, server)
    if tag:
        yield added_folder(tag) / SOURCE_FOLDER


def _build_tag(libraries: Path, server: Path | None) -> str | None:
    """A build from an archive calls itself build 0 or 1, and only its package knows better."""
    for record in libraries.parent.glob("conda-meta/llama.cpp-[0-9]*.json"):
        return f"b{number}" if (number := record.name.split("-")[1]).isdecimal() else number
    found = re.search(r"(?:^|build )(\d{3,})\b", server_version(server)) if server else None
    return f"b{found[1]}" if found else None


def first_file(paths: Iterable[Path]) -> Path | None:
    return next((path for path in paths if path.is_file()), None)

"""A libllama of the user's own: whether our bindings fit it, and what to call it."""

import re
import sys
from importlib.metadata import files
from pathlib import Path

from ..core.digests import file_digest
from ..core.errors import UsageError

VARIABLE = "LLAMA_CPP_LIB_PATH"
LIBRARY = "libllama.dylib" if sys.platform == "darwin" else "libllama.so"
COMMENTS = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
STRUCTS = re.compile(r"struct (\w+) ?\{((?:[^{}]|\{[^{}]*\})*)\}")
FUNCTIONS = re.compile(r"(?:LLAMA|GGML)_API ([^;(){}#]*?(\w+) ?\([^;]*?\))(?=;|, ?\")")
CONSTANTS = re.compile(r"\b((?:LLAMA|GGML)_\w+) ?= ?([^,}]+)")
# The bindings use all of llama.h. Of ggml.h, only these are declared on our side.
GGML_NAMES = re.compile(
    r"ggml_(tensor|type_traits|quantize_\w+|validate_row_data|get_type_traits)|GGML_TYPE_(?!COUNT)\w+"
)


def describe_library(folder: Path) -> str:
    """Refuses a library that differs from the pinned one in anything that the bindings declare."""
    include = folder.resolve().parent / "include"
    for path in (folder / LIBRARY, include / "llama.h", include / "ggml.h"):
        if not path.is_file():
            raise UsageError(
                f"{VARIABLE} is set, and {path} does not exist.",
                "Set it to the lib folder that `cmake --install` made, which has include beside it.",
            )
    pinned = {path.name: Path(str(path.locate())) for path in files("llama-cpp-python") or ()}
    changed = []
    for header in ("llama.h", "ggml.h"):
        ours, theirs = _declarations(pinned[header]), _declarations(include / header)
        used = [name for name in ours if header == "llama.h" or GGML_NAMES.fullmatch(name)]
        changed += [name for name in used if theirs.get(name) != ours[name]]
    if changed:
        raise UsageError(
            f"The interface of the libllama in {folder} does not match: {len(changed)} declarations differ, "
            f"among them {', '.join(changed[:4])}.",
            f"Build it from a tree nearer to the pinned one, or unset {VARIABLE}.",
        )
    return f"libllama sha256:{file_digest(folder / LIBRARY)[:16]}"


def _declarations(header: Path) -> dict[str, str]:
    text = " ".join(COMMENTS.sub(" ", header.read_text(encoding="utf-8")).split())
    pairs = [
        *STRUCTS.findall(text),
        *((name, whole) for whole, name in FUNCTIONS.findall(text)),
        *CONSTANTS.findall(text),
    ]
    return {name: body.replace(" ", "") for name, body in pairs}

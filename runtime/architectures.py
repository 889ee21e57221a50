"""Whether libllama knows an architecture or a tokenizer. No function of it lists them, so it is shown one."""

import re
from contextlib import suppress

from ..core.child import ChildFailed
from ..core.errors import OldRuntimeError
from ..core.files import scratch_folder, write_file
from ..formats.header import Header, Metadata, encode_header, string
from . import vocab_child
from .library import runtime_child, runtime_version

UNKNOWN = re.compile(r"unknown (?:model )?(architecture|pre-tokenizer|tokenizer)(?: type)?: '(.{,80}?)'")


def require_architecture(name: str) -> None:
    require_support({"general.architecture": string(name)})


def require_support(metadata: Metadata) -> None:
    """Any other reason for refusing these keys is for the gate to find."""
    with scratch_folder() as scratch, runtime_child() as child:
        path = scratch / "keys.gguf"
        write_file(path, encode_header(Header(metadata)))
        with suppress(ChildFailed):
            unknown = UNKNOWN.search(child.call(vocab_child.load, path) or "")
            if unknown:
                raise OldRuntimeError(
                    f"{runtime_version()} is too old for this model: "
                    f"it does not know the {unknown[1]} {unknown[2]}.",
                    "Run `ggufpress runtime add latest`, or build llama.cpp, and name it with --runtime.",
                )

"""The converter that belongs to a runtime.

The pin's is not in its wheel, so it comes from its source archive.
"""

import re
from pathlib import Path

from ..core.cache import cache_folder
from ..core.errors import AccessError
from ..core.files import scratch_folder
from .archives import PINNED_SOURCE_SHA256, PINNED_TREE, download_pinned_source, unpack
from .install import Runtime

WANTED = re.compile(r"(conversion|gguf-py/gguf)/.*|convert_hf_to_gguf\.py|LICENSE")


def pinned_converter_folder() -> Path:
    return cache_folder("converters") / PINNED_SOURCE_SHA256[:16]


def converter_tree(runtime: Runtime) -> Path:
    """A runtime that came without its converter gets the pin's."""
    if runtime.tree:
        return runtime.tree
    target = pinned_converter_folder()
    if not target.is_dir():
        with scratch_folder(target.parent) as scratch:
            try:
                archive = download_pinned_source(scratch)
            except AccessError as error:
                advice = "Check the network, or name a source tree of llama.cpp with --llama-cpp DIR."
                raise AccessError(error.cause, advice) from None
            unpack(archive, scratch / "tree", WANTED.fullmatch, within=PINNED_TREE)
            if not target.is_dir():  # Another run may have been quicker.
                (scratch / "tree").rename(target)
    return target

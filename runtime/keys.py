"""Which keys libllama reads for a model. No function of it says so, but it refuses one of the wrong type."""

from pathlib import Path

from gguf.constants import GGUFValueType as Kind

from ..core.child import ChildFailed
from ..core.files import scratch_folder, write_file
from ..formats.header import Header, Metadata, Value, encode_header
from .library import runtime_child
from .loading import load_with_log


def keys_read(metadata: Metadata, candidates: Metadata, *, vocab_only: bool = False) -> list[str]:
    """Those of the `candidates` that libllama looks at when it loads a header with `metadata`."""
    read = []
    with runtime_child() as child, scratch_folder() as scratch:
        path = scratch / "keys.gguf"
        for key, value in candidates.items():
            write_file(path, encode_header(Header({**metadata, key: _of_wrong_type(value)})))
            try:
                log = child.call(_log_of_loading, path, vocab_only)
            except ChildFailed:
                read.append(key)
                continue
            if any(key in line and "error loading" in line for line in log.splitlines()):
                read.append(key)
    return read


def _of_wrong_type(value: Value) -> Value:
    """libllama reads no key as F64. It passes over an array where it wants a scalar, and the reverse."""
    if isinstance(value.data, tuple):
        return Value(Kind.FLOAT64, (0.0,))
    return Value(Kind.FLOAT64, 0.0)


def _log_of_loading(path: Path, vocab_only: bool) -> str:
    _, log = load_with_log(path, vocab_only=vocab_only)
    return log

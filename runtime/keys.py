"""Which keys libllama reads for a model. No function of it says so, but it refuses one of the wrong type."""

from functools import cache
from pathlib import Path

from gguf.constants import GGUFValueType as Kind

from ..core.child import ChildFailed
from ..core.files import scratch_folder, write_file
from ..formats.header import Header, Metadata, Value, encode_header
from .architectures import log_of_loading
from .choice import current_runtime
from .library import runtime_child


def keys_read(metadata: Metadata, candidates: Metadata) -> list[str]:
    """Those of the `candidates` that libllama looks at when it loads a header with `metadata`."""
    with runtime_child() as child, scratch_folder() as scratch:
        path, read = Path(scratch, "keys.gguf"), []
        for key, value in candidates.items():
            # libllama reads no key as F64. It passes over an array where it wants a scalar, and the reverse.
            wrong = Value(Kind.FLOAT64, (0.0,) if isinstance(value.data, tuple) else 0.0)
            write_file(path, encode_header(Header({**metadata, key: wrong})))
            try:
                log = child.call(log_of_loading, path)
            except ChildFailed:
                read.append(key)
                continue
            if any(key in line and "error loading" in line for line in log.splitlines()):
                read.append(key)
        return read


def knows_key(key: str) -> bool:
    """False only if libllama cannot read the key, as it does not so much as hold its name."""
    return _holds(current_runtime().library, key)


@cache
def _holds(library: Path, text: str) -> bool:
    return text.encode() in library.read_bytes()

"""The header of a safetensors file, by two range reads, without trusting any number in it.

The safetensors library opens only whole local files, and a source is judged before it is downloaded.
"""

from typing import Any

from ...core.documents import LFS_POINTER, decode_text, parse_json, refuse_lfs_pointer
from ...core.errors import SourceError
from ...core.source import SourceFiles
from .stored import DTYPES, Stored

LENGTH_BYTES = 8
MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
MAX_RANK = 8


def read_safetensors_header(files: SourceFiles, name: str) -> list[Stored]:
    size = files.sizes[name]
    start = files.read(name, 0, len(LFS_POINTER))
    refuse_lfs_pointer(name, start)
    length = int.from_bytes(start[:LENGTH_BYTES], "little")
    if length > MAX_HEADER_BYTES:
        raise _damaged(name, f"it claims a header of {length:,} bytes, and the limit is {MAX_HEADER_BYTES:,}")
    data_start = LENGTH_BYTES + length
    if data_start > size:
        raise _damaged(name, f"it ends inside its header, after {size:,} bytes")
    label = f"The header of {name}"
    entries = parse_json(decode_text(files.read(name, LENGTH_BYTES, length), label), label)
    if not isinstance(entries, dict):
        raise _damaged(name, "its header is no JSON object")
    tensors = [
        _stored(name, key, entry, data_start) for key, entry in entries.items() if key != "__metadata__"
    ]
    end = data_start
    for tensor in sorted(tensors, key=lambda tensor: (tensor.offset, tensor.size)):
        if tensor.offset != end:
            raise _damaged(name, f"the tensor {tensor.name:.200} overlaps another, or follows a gap")
        end += tensor.size
    if end != size:
        raise _damaged(name, f"it has {size:,} bytes, and its header accounts for {end:,}")
    return tensors


def _stored(file: str, name: str, entry: Any, data_start: int) -> Stored:
    if not (isinstance(entry, dict) and _counts(entry.get("shape")) and _counts(entry.get("data_offsets"))):
        raise _damaged(file, f"the tensor {name:.200} has no valid shape or offsets")
    dtype = str(entry.get("dtype"))
    offsets = entry["data_offsets"]
    if dtype not in DTYPES:
        raise SourceError(
            f"The tensor {name:.200} in {file} has the type {dtype:.40}, which ggufpress cannot read.",
            "Convert the 16-bit model that it was made from.",
        )
    tensor = Stored(name, file, dtype, tuple(entry["shape"]), data_start + (offsets or [0])[0])
    if len(offsets) != 2 or offsets[1] - offsets[0] != tensor.size:
        raise _damaged(file, f"the bytes of the tensor {name:.200} do not fit its shape")
    return tensor


def _counts(value: Any) -> bool:
    return (
        isinstance(value, list)
        and len(value) <= MAX_RANK
        and all(type(n) is int and 0 <= n < 2**63 for n in value)
    )


def _damaged(name: str, what: str) -> SourceError:
    return SourceError(f"{name} is truncated or damaged: {what}.", "Download or save it again.")

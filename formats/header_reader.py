"""Reading a GGUF header from a file or by ranges, without trusting any count in it."""

import struct
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from gguf.constants import GGUFValueType as Kind

from ..core.documents import refuse_lfs_pointer
from ..core.errors import SourceError, UsageError
from ..core.source import read_range
from .header import MAGIC, SCALAR_CODES, Header, TensorInfo, Value, aligned
from .tensor_types import TYPE_NAMES, block_weights

READ_AHEAD = 1 << 20
MAX_HEADER_BYTES = 128 << 20
MAX_ARRAY_ITEMS = 4_000_000
MAX_KEYS = 65_536
MAX_TENSORS = 262_144
MAX_RANK = 4


def read_header(path: Path) -> Header:
    if not path.is_file():
        raise UsageError(f"{path} is not a file.", "Name a GGUF file.")
    return parse_header(partial(read_range, path), path.name)


def parse_header(read: Callable[[int, int], bytes], name: str) -> Header:
    """`read(offset, length)` is asked for the header and at most `READ_AHEAD` bytes more."""
    cursor = _Cursor(read, name)
    magic = cursor.take(len(MAGIC))
    refuse_lfs_pointer(name, bytes(cursor.buffer[:64]))
    if magic != MAGIC:
        raise cursor.fault("it does not start with GGUF")
    version, tensor_count, key_count = cursor.unpack("<IQQ")
    if version not in (2, 3):
        raise cursor.fault(f"its version is {version}, not little-endian 2 or 3")
    metadata: dict[str, Value] = {}
    for _ in range(cursor.bounded(key_count, MAX_KEYS, "keys")):
        [key] = cursor.strings(1)
        if key in metadata:
            raise cursor.fault(f"it has the key {key} twice")
        metadata[key] = _read_value(cursor, key)
    tensors = tuple(_read_tensor(cursor) for _ in range(cursor.bounded(tensor_count, MAX_TENSORS, "tensors")))
    given = metadata.get("general.alignment")
    if given and not (
        given.kind == Kind.UINT32 and isinstance(given.data, int) and given.data.bit_count() == 1
    ):
        raise cursor.fault("general.alignment is not a power of two")
    return Header(metadata, tensors, aligned(cursor.position, Header(metadata).alignment))


class _Cursor:
    def __init__(self, read: Callable[[int, int], bytes], name: str) -> None:
        self.read = read
        self.name = name
        self.buffer = bytearray()
        self.position = 0
        self.items = 0

    def fault(self, what: str) -> SourceError:
        return SourceError(
            f"{self.name} is not a readable GGUF file: {what}.", "Download or convert the file again."
        )

    def bounded(self, count: int, limit: int, what: str) -> int:
        if count > limit:
            raise self.fault(f"it claims {count:,} {what}, and the limit is {limit:,}")
        return count

    def reach(self, end: int) -> None:
        self.bounded(end, MAX_HEADER_BYTES, "bytes of header")
        if end > len(self.buffer):
            self.buffer += self.read(len(self.buffer), max(end - len(self.buffer), READ_AHEAD))
        if end > len(self.buffer):
            raise self.fault("it ends inside its header")

    def take(self, size: int) -> bytearray:
        self.reach(self.position + size)
        self.position += size
        return self.buffer[self.position - size : self.position]

    def unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(layout, self.take(struct.calcsize(layout)))

    def strings(self, count: int) -> list[str]:
        # The hot loop: a vocabulary has up to a million of these.
        buffer = self.buffer
        position = self.position
        length_at = struct.Struct("<Q").unpack_from
        texts = []
        for _ in range(count):
            start = position + 8
            if start > len(buffer):
                self.reach(start)
            position = start + length_at(buffer, position)[0]
            if position > len(buffer):
                self.reach(position)
            texts.append(buffer[start:position].decode("utf-8", "surrogateescape"))
        self.position = position
        return texts


def _read_value(cursor: _Cursor, key: str) -> Value:
    [kind] = cursor.unpack("<I")
    count = 1
    is_array = kind == Kind.ARRAY
    if is_array:
        kind, count = cursor.unpack("<IQ")
        cursor.items = cursor.bounded(cursor.items + count, MAX_ARRAY_ITEMS, "array items")
    if kind == Kind.STRING:
        items = tuple(cursor.strings(count))
    elif kind in SCALAR_CODES:
        items = cursor.unpack(f"<{count}{SCALAR_CODES[kind]}")
    else:
        raise cursor.fault(f"the key {key} has the unknown type {kind}")
    return Value(Kind(kind), items if is_array else items[0])


def _read_tensor(cursor: _Cursor) -> TensorInfo:
    [name] = cursor.strings(1)
    [rank] = cursor.unpack("<I")
    *sizes, type_id, offset = cursor.unpack(f"<{cursor.bounded(rank, MAX_RANK, 'dimensions')}QIQ")
    if type_id not in TYPE_NAMES:
        raise cursor.fault(f"the tensor {name} has the unknown type {type_id}")
    if not sizes or sizes[0] % block_weights(TYPE_NAMES[type_id]):
        raise cursor.fault(f"the rows of {name} are not whole blocks of {TYPE_NAMES[type_id]}")
    return TensorInfo(name, tuple(reversed(sizes)), TYPE_NAMES[type_id], offset)

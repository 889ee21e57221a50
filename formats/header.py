"""A GGUF header as a value, and its bytes.

The gguf package's reader needs the whole file and takes 12 s on a large vocabulary, and its writer packs
arrays item by item. Headers here come by range requests and are written for every trial, so both
directions are our own; `header_reader` is the other one.
"""

import math
import struct
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from gguf.constants import GGUF_DEFAULT_ALIGNMENT
from gguf.constants import GGUFValueType as Kind

from .tensor_types import TYPE_IDS, byte_count

MAGIC = b"GGUF"
VERSION = 3
SCALAR_CODES = {
    Kind.UINT8: "B", Kind.INT8: "b", Kind.UINT16: "H", Kind.INT16: "h", Kind.UINT32: "I", Kind.INT32: "i",
    Kind.UINT64: "Q", Kind.INT64: "q", Kind.FLOAT32: "f", Kind.FLOAT64: "d", Kind.BOOL: "?",
}  # fmt: skip


@dataclass(frozen=True)
class Value:
    """One key's value. A tuple in `data` is an array of `kind`.

    Bytes of a string that are not UTF-8 are held as surrogate escapes, so that they survive a rewrite.
    """

    kind: Kind
    data: Any

    @cached_property
    def encoded(self) -> bytes:
        """Kept, since one vocabulary goes into every quant's header, to be planned, sized and written."""
        if isinstance(self.data, tuple):
            items = self.data
            prefix = struct.pack("<IIQ", Kind.ARRAY, self.kind, len(self.data))
        else:
            items = (self.data,)
            prefix = struct.pack("<I", self.kind)
        if self.kind == Kind.STRING:
            return prefix + _strings(items)
        return prefix + struct.pack(f"<{len(items)}{SCALAR_CODES[self.kind]}", *items)


Metadata = Mapping[str, Value]


def _value(kind: Kind, data: Any) -> Value:
    return Value(kind, data if isinstance(data, str | int | float) else tuple(data))


def u32(data: int | Iterable[int]) -> Value:
    return _value(Kind.UINT32, data)


def u64(data: int | Iterable[int]) -> Value:
    return _value(Kind.UINT64, data)


def i32(data: int | Iterable[int]) -> Value:
    return _value(Kind.INT32, data)


def f32(data: float | Iterable[float]) -> Value:
    """Rounded as the file will round it, so that a value read back compares equal."""
    scalar = isinstance(data, int | float)
    items = [data] if isinstance(data, int | float) else list(data)
    rounded = struct.unpack(f"<{len(items)}f", struct.pack(f"<{len(items)}f", *items))
    return Value(Kind.FLOAT32, rounded[0] if scalar else rounded)


def flag(data: bool | Iterable[bool]) -> Value:
    return _value(Kind.BOOL, data)


def string(data: str | Iterable[str]) -> Value:
    return _value(Kind.STRING, data)


def blob(data: bytes) -> Value:
    return _value(Kind.UINT8, data)


@dataclass(frozen=True)
class TensorInfo:
    """`shape` is in numpy's order, with the row last. `offset` counts from the header's end."""

    name: str
    shape: tuple[int, ...]
    type: str
    offset: int = 0

    @property
    def size(self) -> int:
        return byte_count(self.type, math.prod(self.shape))


@dataclass(frozen=True)
class Header:
    """`data_start` is where tensor data begins in the file that the header was read from."""

    metadata: Metadata
    tensors: tuple[TensorInfo, ...] = ()
    data_start: int = field(default=0, compare=False)

    def get(self, key: str, default: Any = None) -> Any:
        return self.metadata[key].data if key in self.metadata else default

    @property
    def alignment(self) -> int:
        return int(self.get("general.alignment", GGUF_DEFAULT_ALIGNMENT))

    @property
    def data_size(self) -> int:
        return max((aligned(t.offset + t.size, self.alignment) for t in self.tensors), default=0)


def aligned(size: int, alignment: int = GGUF_DEFAULT_ALIGNMENT) -> int:
    return -(-size // alignment) * alignment


def lay_out(tensors: Iterable[TensorInfo]) -> tuple[TensorInfo, ...]:
    """The same tensors, one after another at the default alignment."""
    placed, offset = [], 0
    for tensor in tensors:
        placed.append(TensorInfo(tensor.name, tensor.shape, tensor.type, offset))
        offset += aligned(tensor.size)
    return tuple(placed)


def encode_header(header: Header) -> bytes:
    """The header with its padding. For a header without tensors, this is the whole file."""
    parts = [MAGIC, struct.pack("<IQQ", VERSION, len(header.tensors), len(header.metadata))]
    parts += [encode_entry(key, value) for key, value in header.metadata.items()]
    parts += [encode_tensor_info(tensor) for tensor in header.tensors]
    data = b"".join(parts)
    return data.ljust(aligned(len(data), header.alignment), b"\0")


def encode_entry(key: str, value: Value) -> bytes:
    return _strings([key]) + value.encoded


def encode_tensor_info(tensor: TensorInfo) -> bytes:
    rank = len(tensor.shape)
    fields = (rank, *reversed(tensor.shape), TYPE_IDS[tensor.type], tensor.offset)
    return _strings([tensor.name]) + struct.pack(f"<I{rank}QIQ", *fields)


def _strings(texts: Sequence[str]) -> bytes:
    pack = struct.Struct("<Q").pack
    return b"".join([pack(len(data := text.encode("utf-8", "surrogateescape"))) + data for text in texts])

"""A GGUF file's header as JSON data."""

import math
from pathlib import Path
from typing import Any, cast

from pydantic import JsonValue

from ..core.visible import encodable
from .header import Value
from .header_reader import read_header
from .report import Record

SHOWN_ITEMS = 8


class TensorRow(Record):
    name: str
    shape: tuple[int, ...]
    type: str
    size: int


class Inspection(Record):
    """A long array is given by its `length` and its `first` items, unless it is one of ggufpress's own."""

    name: str
    size: int
    metadata: dict[str, JsonValue]
    tensors: tuple[TensorRow, ...]


def inspect_file(path: Path) -> Inspection:
    header = read_header(path)
    return Inspection(
        name=encodable(path.name),
        size=path.stat().st_size,
        metadata={encodable(key): _summary(key, value) for key, value in header.metadata.items()},
        tensors=tuple(
            TensorRow(name=encodable(t.name), shape=t.shape, type=t.type, size=t.size) for t in header.tensors
        ),
    )


def _summary(key: str, value: Value) -> JsonValue:
    if not isinstance(value.data, tuple):
        return _item(value.data)
    if key.startswith("ggufpress.") or len(value.data) <= SHOWN_ITEMS:
        return [_item(item) for item in value.data]
    return {"length": len(value.data), "first": [_item(item) for item in value.data[:SHOWN_ITEMS]]}


def _item(item: Any) -> JsonValue:
    if isinstance(item, float):
        return float(f"{item:.7g}") if math.isfinite(item) else str(item)
    return encodable(item) if isinstance(item, str) else cast(int, item)

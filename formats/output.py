"""One quant on disk, as the gate sees it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ..core.errors import SourceError
from ..core.files import write_file
from ..core.source import read_range
from .header import Header, TensorInfo, encode_header
from .header_reader import read_header
from .quants import FILE_TYPES
from .tensor_types import byte_count


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    start: int
    info: TensorInfo

    def read(self, first_row: int, last_row: int) -> bytes:
        row = byte_count(self.info.type, self.info.shape[-1])
        return read_range(self.path, self.start + first_row * row, (last_row - first_row) * row)

    def has_shape(self, shape: tuple[int, ...]) -> bool:
        """ggml does not tell a shape from the same one with ones before it."""
        return (1,) * len(shape) + self.info.shape == (1,) * len(self.info.shape) + shape


@dataclass(frozen=True)
class Output:
    """`paths` is one file, or all shards in order."""

    quant: str
    paths: tuple[Path, ...]

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(path.name for path in self.paths)

    @property
    def size(self) -> int:
        return sum(path.stat().st_size for path in self.paths)

    @cached_property
    def headers(self) -> list[Header]:
        return [read_header(path) for path in self.paths]

    @property
    def with_imatrix(self) -> bool:
        return has_imatrix(self.headers[0])

    @cached_property
    def tensors(self) -> Mapping[str, StoredTensor]:
        """A damaged file is a `SourceError`."""
        tensors = {}
        for path, header in zip(self.paths, self.headers, strict=True):
            size = path.stat().st_size
            for info in header.tensors:
                if info.name in tensors:
                    raise SourceError(f"{path.name} holds {info.name} a second time.")
                if header.data_start + info.offset + info.size > size:
                    raise SourceError(f"{path.name} is cut short: it ends before the end of {info.name}.")
                tensors[info.name] = StoredTensor(path, header.data_start + info.offset, info)
        return tensors

    @property
    def damage(self) -> str | None:
        """Why its tensors cannot be read, if they cannot."""
        try:
            has_tensors = self.tensors or self.headers[0].get("split.tensors.count")
        except SourceError as error:
            return error.cause
        return None if has_tensors else "The file has no tensors."


def has_imatrix(header: Header) -> bool:
    return any(key.startswith("quantize.imatrix.") for key in header.metadata)


def labelled_quant(header: Header) -> str | None:
    return next(
        (name for name, number in FILE_TYPES.items() if number == header.get("general.file_type")), None
    )


def write_header_only(path: Path, header: Header) -> None:
    """The header, and a hole in place of its data."""
    os.truncate(path, write_file(path, encode_header(header)) + header.data_size)

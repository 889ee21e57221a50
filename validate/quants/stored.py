"""Where the tensors of an output lie in its files."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ...core.errors import SourceError
from ...core.source import read_range
from ...formats.header import Header, TensorInfo
from ...formats.header_reader import read_header
from ...formats.output import Output
from ...formats.tensor_types import byte_count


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
class StoredOutput:
    """`header` is the first shard's."""

    output: Output
    header: Header
    tensors: Mapping[str, StoredTensor]

    @property
    def with_imatrix(self) -> bool:
        return self.output.with_imatrix or "quantize.imatrix.file" in self.header.metadata


def open_output(output: Output) -> StoredOutput:
    headers = [read_header(path) for path in output.paths]
    tensors = {}
    for path, header in zip(output.paths, headers, strict=True):
        size = path.stat().st_size
        for info in header.tensors:
            if info.name in tensors:
                raise SourceError(f"{path.name} holds {info.name} a second time.")
            if header.data_start + info.offset + info.size > size:
                raise SourceError(f"{path.name} is cut short: it ends before the end of {info.name}.")
            tensors[info.name] = StoredTensor(path, header.data_start + info.offset, info)
    return StoredOutput(output, headers[0], tensors)

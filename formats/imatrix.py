"""Importance matrices, in llama.cpp's GGUF format and its older one."""

import struct
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

import numpy as np
from numpy.typing import NDArray

from ..core.documents import refuse_lfs_pointer
from ..core.errors import SourceError, UsageError
from ..core.files import write_atomically
from ..core.source import read_range
from .header import MAGIC, Header, Metadata, TensorInfo, aligned, encode_header, lay_out, string, u32
from .header_reader import read_header

SUMS, COUNTS = ".in_sum2", ".counts"
RECOMPUTE = "Download the matrix again, or compute one with --calibration TEXT."


@dataclass(frozen=True, eq=False)
class Activations:
    """The squares of one tensor's inputs: a row of `sums` for each expert, over `counts` tokens each."""

    sums: NDArray[np.float32]
    counts: NDArray[np.float32]

    def importance(self) -> NDArray[np.float32]:
        """The means, as llama-quantize takes them: all columns count alike in an expert that never ran."""
        counts = self.counts[:, None]
        means: NDArray[np.float32] = np.divide(self.sums, counts, np.ones_like(self.sums), where=counts > 0)
        return means


@dataclass(frozen=True, eq=False)
class ImportanceMatrix:
    """`entries` go by tensor name. `dataset` names the calibration text, without any folder."""

    entries: Mapping[str, Activations]
    dataset: str = ""
    chunk_count: int = 0
    chunk_size: int = 0


def imatrix_metadata(matrix: ImportanceMatrix, file_name: str = "imatrix.gguf") -> Metadata:
    """The keys by which a quant tells that a matrix shaped it."""
    keys = {
        "file": string(file_name),
        "dataset": string(matrix.dataset),
        "entries_count": u32(len(matrix.entries)),
        "chunks_count": u32(matrix.chunk_count),
    }
    return {f"quantize.imatrix.{name}": value for name, value in keys.items() if value.data}


def write_imatrix(path: Path, matrix: ImportanceMatrix) -> None:
    arrays: dict[str, NDArray[np.float32]] = {}
    for name, entry in sorted(matrix.entries.items()):
        arrays |= {name + SUMS: entry.sums, name + COUNTS: entry.counts[:, None]}
    metadata = {
        "general.type": string("imatrix"),
        "imatrix.datasets": string([matrix.dataset]),
        "imatrix.chunk_count": u32(matrix.chunk_count),
        "imatrix.chunk_size": u32(matrix.chunk_size),
    }
    header = Header(metadata, lay_out(TensorInfo(name, array.shape, "F32") for name, array in arrays.items()))
    data = [array.tobytes().ljust(aligned(array.nbytes), b"\0") for array in arrays.values()]
    write_atomically(path, b"".join([encode_header(header), *data]))


def read_imatrix(path: Path) -> ImportanceMatrix:
    if not path.is_file():
        raise UsageError(f"{path} is not a file.", "Name an importance matrix that llama-imatrix wrote.")
    start = read_range(path, 0, 64)
    refuse_lfs_pointer(path.name, start)
    try:
        return _read_gguf(path) if start.startswith(MAGIC) else _read_legacy(path)
    except ValueError as fault:
        raise SourceError(f"{path.name} is not a readable importance matrix: {fault}.", RECOMPUTE) from None


def _read_gguf(path: Path) -> ImportanceMatrix:
    header = read_header(path)
    tensors = {tensor.name: tensor for tensor in header.tensors}

    def values(name: str) -> NDArray[np.float32]:
        if name not in tensors or tensors[name].type != "F32":
            raise ValueError(f"it has no F32 tensor {name}")
        start, size = header.data_start + tensors[name].offset, tensors[name].size
        if start + size > path.stat().st_size:
            raise ValueError(f"it ends inside {name}")
        return np.frombuffer(read_range(path, start, size), np.float32)

    entries = {}
    for name in (name.removesuffix(SUMS) for name in tensors if name.endswith(SUMS)):
        sums = values(name + SUMS)
        counts = values(name + COUNTS)
        if not counts.size or sums.size % counts.size:
            raise ValueError(f"the sums and counts of {name} do not match")
        entries[name] = Activations(sums.reshape(counts.size, -1), counts.round())
    if not entries:
        raise ValueError(f"it has no tensor whose name ends with {SUMS}")
    datasets = header.get("imatrix.datasets")
    dataset = str(datasets[0]) if isinstance(datasets, tuple) and datasets else ""
    count, size = (_count(header.get(f"imatrix.chunk_{key}")) for key in ("count", "size"))
    return ImportanceMatrix(entries, _without_folder(dataset), count, size)


def _read_legacy(path: Path) -> ImportanceMatrix:
    size = path.stat().st_size
    with path.open("rb") as file:

        def take(length: int) -> bytes:
            if not 0 <= length <= size - file.tell():
                raise ValueError("it is cut short, or in neither of llama.cpp's formats")
            return file.read(length)

        def integer() -> int:
            return int(struct.unpack("<i", take(4))[0])

        entries = {}
        for _ in range(integer()):
            name = take(integer()).decode(errors="replace")
            calls = integer()
            sums = np.frombuffer(take(4 * integer()), np.float32)
            if not sums.size:
                raise ValueError(f"the entry {name!r} is empty")
            entries[name] = Activations(sums[None], np.array([max(calls, 1)], np.float32))
        if not entries:
            raise ValueError("it has no entries")
        # The oldest files end here.
        chunk_count = integer() if file.tell() < size else 0
        dataset = take(integer()).decode(errors="replace") if file.tell() < size else ""
    return ImportanceMatrix(entries, _without_folder(dataset), _count(chunk_count))


def _count(value: object) -> int:
    return value if isinstance(value, int) and 0 <= value < 1 << 32 else 0


def _without_folder(path: str) -> str:
    return PureWindowsPath(path).name  # It splits at both kinds of slash.

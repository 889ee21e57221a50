"""Where the tensors of a pytorch_model.bin lie, according to torch's weights-only loader.

torch runs in a child process and reads only the pickle. The values are later read by range, as from
safetensors.
"""

import io
import re
from collections.abc import Sequence
from dataclasses import astuple
from typing import Any

import numpy as np

from ...core.child import Child
from ...core.documents import LFS_POINTER, refuse_lfs_pointer
from ...core.errors import SourceError
from ...core.source import SourceFiles
from .stored import DTYPES, Stored

ZIP_MAGIC = b"PK"
SIZE_FIELD_BYTES = 8
RESAVE = "Load it in transformers if you trust it, and save it again as safetensors."


def read_pickle_headers(files: SourceFiles, names: Sequence[str]) -> list[Stored]:
    # Only this process has the credentials for range reads, so the child gets local files.
    paths = [str(files.fetch(name)) for name in names]
    tensors = []
    with Child("torch's loader", untrusted=True) as child:
        for name, path in zip(names, paths, strict=True):
            refuse_lfs_pointer(name, files.read(name, 0, len(LFS_POINTER)))
            for key, file, dtype, shape, offset, by_columns in child.call(locate_tensors, path, name):
                tensors.append(Stored(key, file, dtype, tuple(shape), offset, by_columns))
    for tensor in tensors:
        if tensor.offset + tensor.size > files.sizes[tensor.file]:
            raise SourceError(f"{tensor.file} ends inside the tensor {tensor.name}.", "Download it again.")
    return tensors


def locate_tensors(path: str, name: str) -> list[tuple[Any, ...]]:
    import torch

    with _Skimmer(path) as file:
        zipped = file.read(len(ZIP_MAGIC)) == ZIP_MAGIC
        file.seek(0)
        try:
            state = torch.load(path if zipped else file, "meta" if zipped else "cpu", weights_only=True)
        except Exception as error:
            # torch's own text advises loading it unsafely; only the name of what it refused is of use.
            refused = re.search(r"GLOBAL (\S+)", str(error))
            why = f"it would run {refused[1]}" if refused else "it is truncated, damaged or not only weights"
            raise SourceError(f"{name} cannot be loaded as weights only: {why}.", RESAVE) from None
    if not (isinstance(state, dict) and all(isinstance(tensor, torch.Tensor) for tensor in state.values())):
        raise SourceError(f"{name} holds more than named tensors; it may be a training state.", RESAVE)
    return [astuple(_stored(name, str(key), tensor, file.offsets)) for key, tensor in state.items()]


def _stored(file: str, name: str, tensor: Any, offsets: dict[int, int]) -> Stored:
    dtype = next((key for key, kind in DTYPES.items() if f"torch.{kind.name}" == str(tensor.dtype)), None)
    storage = tensor.untyped_storage()
    start = storage._checkpoint_offset if tensor.is_meta else offsets.get(storage.data_ptr(), 0)
    by_columns = not tensor.is_contiguous() and tensor.ndim == 2 and tensor.T.is_contiguous()
    if dtype is None or start is None or not (tensor.is_contiguous() or by_columns):
        raise SourceError(f"The tensor {name} in {file} has a type or layout that cannot be read.", RESAVE)
    offset = start + tensor.storage_offset() * tensor.element_size()
    return Stored(name, file, dtype, tuple(tensor.shape), offset, by_columns)


class _Skimmer(io.BufferedReader):
    """Notes where each storage would be read from, as the format before torch 1.6 lists no offsets."""

    def __init__(self, path: str) -> None:
        super().__init__(io.FileIO(path))
        self.offsets: dict[int, int] = {}

    def fileno(self) -> int:
        raise io.UnsupportedOperation  # With a descriptor, torch would bypass `readinto`.

    def readinto(self, buffer: Any) -> int:
        target = np.frombuffer(buffer, np.uint8)
        self.offsets[target.ctypes.data] = self.tell()
        if target.size <= SIZE_FIELD_BYTES:
            return super().readinto(buffer)
        self.seek(target.size, io.SEEK_CUR)
        return target.size

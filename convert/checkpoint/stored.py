"""A tensor as it lies in a weight file."""

import math
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ...core.errors import SourceError
from ...core.source import SourceFiles
from .lazy import Lazy

UNPACKED = "Have the library that packed it save it in 16 bits, and convert that."
# By safetensors' names.
DTYPES: dict[str, np.dtype[Any]] = {
    name: np.dtype(kind)
    for name, kind in {
        "F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16,
        "F8_E4M3": ml_dtypes.float8_e4m3fn, "F8_E5M2": ml_dtypes.float8_e5m2,
        "F8_E8M0": ml_dtypes.float8_e8m0fnu,
        "I64": np.int64, "I32": np.int32, "I16": np.int16, "I8": np.int8,
        "U64": np.uint64, "U32": np.uint32, "U16": np.uint16, "U8": np.uint8, "BOOL": np.bool_,
    }.items()
}  # fmt: skip


@dataclass(frozen=True, slots=True)
class Stored:
    """`offset` counts from the start of `file`. A pickle may keep a matrix `by_columns`."""

    name: str
    file: str
    dtype: str
    shape: tuple[int, ...]
    offset: int
    by_columns: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize

    def part(self, number: int) -> "Stored":
        """One entry of the first axis."""
        offset = self.offset + number * self.size // self.shape[0]
        return replace(self, shape=self.shape[1:], offset=offset)

    def lazy(self, files: SourceFiles) -> Lazy:
        """The values in their own type. A scalar counts as a vector of one."""
        shape = self.shape[::-1] if self.by_columns else self.shape or (1,)
        dtype = DTYPES[self.dtype]
        row_bytes = shape[-1] * dtype.itemsize

        def read(start: int, stop: int) -> NDArray[Any]:
            length = (stop - start) * row_bytes
            data = files.read(self.file, self.offset + start * row_bytes, length)
            if len(data) != length:
                raise SourceError(f"{self.file} ends inside the tensor {self.name}.", "Download it again.")
            return np.frombuffer(data, dtype).reshape(stop - start, shape[-1])

        tensor = Lazy(shape, self.name, read)
        return tensor.transposed() if self.by_columns else tensor


@dataclass
class StoredTensors:
    """By plain name. `unused` holds those that nobody has taken or skipped yet."""

    files: SourceFiles
    stored: dict[str, Stored]
    unused: dict[str, Stored]

    def dtype(self, name: str) -> str | None:
        return self.stored[name].dtype if name in self.stored else None

    def raw(self, name: str, dtypes: tuple[str, ...], viewed_as: str | None = None) -> Lazy:
        """A tensor of one of these types. Its rows' bytes may be `viewed_as` another."""
        if name not in self.stored:
            raise SourceError(f"The scales {name} of a quantized tensor are missing.", UNPACKED)
        tensor = self.stored[name]
        if tensor.dtype not in dtypes:
            raise SourceError(
                f"The tensor {tensor.name} has the type {tensor.dtype}, not {dtypes[0]}.", UNPACKED
            )
        self.unused.pop(name, None)
        if viewed_as:
            *outer, width = tensor.shape or (1,)
            width = width * DTYPES[tensor.dtype].itemsize // DTYPES[viewed_as].itemsize
            tensor = replace(tensor, dtype=viewed_as, shape=(*outer, width))
        return tensor.lazy(self.files)


def beside(name: str, part: str) -> str:
    """The name of another tensor of the module whose weight has this `name`."""
    return f"{name.removesuffix('.weight')}.{part}" if name.endswith(".weight") else ""

"""The source's tensors for transformers, in float32 and still unread. This imports torch."""

import json
import math
import re
from collections.abc import Iterator
from functools import lru_cache, partial
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

import torch

from ..core.parent import ask_parent
from .checkpoint import Checkpoint
from .mlx_layout import as_in_transformers
from .packings import unpacked
from .unread import Origin, Unread

# What torch.compile, DataParallel, FSDP and gradient checkpointing put into the names.
WRAPPERS = re.compile(r"^module\.|\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
# The text model of a multimodal checkpoint is loaded as a model of its own.
TEXT_MODEL = re.compile(r"^(model\.(?=language_model\.))?(language_model\.)?|(?<=^model\.)text_model\.")
# Only the whole of Kimi K2.5 knows that transformers saves its text model's layers under this name.
KIMIS_LAYERS = re.compile(r"(?<=^language_model\.model\.)blocks\.")
# By safetensors' names.
DTYPES = {
    "F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16", "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu", "I64": "int64", "I32": "int32", "I16": "int16",
    "I8": "int8", "U64": "uint64", "U32": "uint32", "U16": "uint16", "U8": "uint8", "BOOL": "bool",
}  # fmt: skip
LENGTH_BYTES = 8
BYTES_AT_ONCE = 1 << 22


def load_state(source: Checkpoint, *, as_text_model: bool = True) -> dict[str, Any]:
    """Every tensor under the source's own name, with packed weights decoded."""
    state = {}
    decoded = unpacked(dict(_stored_tensors(source)), source.packing)
    for name, tensor in as_in_transformers(decoded, str(source.written.get("model_type"))).items():
        name = KIMIS_LAYERS.sub("layers.", WRAPPERS.sub("", name))
        state[TEXT_MODEL.sub("", name) if as_text_model else name] = tensor
    return state


def _stored_tensors(source: Checkpoint) -> Iterator[tuple[str, Unread]]:
    for file in source.safetensors:
        length = int.from_bytes(ask_parent(file, 0, LENGTH_BYTES), "little")
        header = json.loads(ask_parent(file, LENGTH_BYTES, length))
        header.pop("__metadata__", None)
        for name, entry in header.items():
            shape, dtype = entry["shape"], getattr(torch, DTYPES[entry["dtype"]])
            start = LENGTH_BYTES + length + entry["data_offsets"][0]
            origin = Origin(partial(_read, file, start, shape, dtype))
            if shape:
                origin.rows = partial(_read_rows, file, start, shape, dtype)
            yield name, Unread(shape, dtype, origin)
    for path in source.pickles:
        for name, tensor in torch.load(path, "meta", weights_only=True).items():
            yield name, Unread(tensor.shape, tensor.dtype, Origin(partial(_read_pickled, path, name)))


def _read(file: str, offset: int, shape: list[int], dtype: Any) -> Any:
    data = torch.empty(math.prod(shape) * dtype.itemsize, dtype=torch.uint8)
    room = data.numpy().data
    for start in range(0, len(room), BYTES_AT_ONCE):
        length = min(BYTES_AT_ONCE, len(room) - start)
        room[start : start + length] = ask_parent(file, offset + start, length)
    return data.view(dtype).reshape(shape)


def _read_rows(file: str, offset: int, shape: list[int], dtype: Any, start: int, stop: int) -> Any:
    row_bytes = math.prod(shape[1:]) * dtype.itemsize
    return _read(file, offset + start * row_bytes, [stop - start, *shape[1:]], dtype)


def _read_pickled(path: Path, name: str) -> Any:
    return _pickled(path)[name].clone(memory_format=torch.contiguous_format)


@lru_cache(maxsize=1)
def _pickled(path: Path) -> Any:
    """Only the format that torch has written since 1.6 can be mapped. An older file is held whole."""
    return torch.load(path, "cpu", weights_only=True, mmap=is_zipfile(path))

"""A whole model in a scratch file, for what needs to run it before or beside its quants."""

import math
from pathlib import Path

from ...formats.header import Header, Metadata
from ...formats.mapped import MappedModel
from ...formats.tensor_types import byte_count
from ...runtime.ggml import STORED_TYPES
from .plan import Mix, plan_types
from .write import write_files


def stored_quant(model: MappedModel) -> str:
    """F32, F16 or BF16: the type that the source holds its matrices in. This reads one chunk."""
    largest = max(model.tensors, key=lambda tensor: (not tensor.fixed_type, math.prod(tensor.shape)))
    return STORED_TYPES[largest.read(*next(largest.chunks())).dtype.name]


def estimated_size(model: MappedModel, quant: str) -> int:
    """The tensor bytes of an F32, F16, BF16 or Q8_0 file, nearly, without asking llama.cpp."""
    size = 0
    for tensor in model.tensors:
        matrix_type = "F32" if quant == "F32" else tensor.fixed_type or quant
        size += byte_count(matrix_type if len(tensor.shape) > 1 else "F32", math.prod(tensor.shape))
    return size


def write_scratch_model(model: MappedModel, vocab: Metadata, quant: str, path: Path, threads: int) -> None:
    tensors = plan_types(model, [Mix(quant, quant)])[quant]
    files = {path: Header({**vocab, **model.metadata}, tensors)}
    write_files(
        model,
        files,
        threads=threads,
        kernels="ggml",
        title=f"Writing a scratch file in {quant}",
        hashed=False,
    )

"""A whole model in a scratch file, for what needs to run it before or beside its quants."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from types import MappingProxyType

from ..convert.quantize.plan import Mix, plan_types
from ..convert.quantize.write import Kernels, write_files
from ..core.source import read_range
from ..formats.header import Header, Metadata, TensorInfo, Value, lay_out, string, u32
from ..formats.imatrix import ImportanceMatrix
from ..formats.mapped import MappedModel
from ..formats.tensor_types import byte_count
from ..runtime.ggml import STORED_TYPES

# Every tensor in F32, even those that the quant F32 keeps in another type. Proofs run this.
EXACT = "plain F32"
# Packed weights are decoded to F32, which would take up to eight times their disk.
LARGEST_F32_TO_CALIBRATE = 1 << 30


def stored_quant(model: MappedModel) -> str:
    """F32, F16 or BF16: the type that the source holds its matrices in. This reads one chunk."""
    largest = max(model.tensors, key=lambda tensor: (not tensor.fixed_type, math.prod(tensor.shape)))
    return STORED_TYPES[largest.read(*next(largest.chunks())).dtype.name]


def calibration_quant(model: MappedModel) -> str:
    """The type in which calibration and the search for types run the unquantized model."""
    stored = stored_quant(model)
    if stored == "F32" and estimated_size(model, "F32") > LARGEST_F32_TO_CALIBRATE:
        return "BF16"
    return stored


def calibration_size(model: MappedModel) -> int:
    """The most that such a file takes. This reads no weight."""
    wide = estimated_size(model, "F32")
    return wide if wide <= LARGEST_F32_TO_CALIBRATE else estimated_size(model, "BF16")


def estimated_size(model: MappedModel, quant: str) -> int:
    """The tensor bytes of an F32, F16, BF16 or Q8_0 file, nearly, without asking llama.cpp."""
    size = 0
    for tensor in model.tensors:
        matrix_type = "F32" if quant == "F32" else tensor.fixed_type or quant
        size += byte_count(matrix_type if len(tensor.shape) > 1 else "F32", math.prod(tensor.shape))
    return size


def bare_vocabulary(model: MappedModel) -> dict[str, Value]:
    """With these keys in place of a vocabulary, a file runs on token ids."""
    size = u32(model.embedding_rows)
    return {"tokenizer.ggml.model": string("none"), f"{model.architecture}.vocab_size": size}


def tensors_in(model: MappedModel, quant: str) -> tuple[TensorInfo, ...]:
    """The model's tensors with the types of a standard quant."""
    if quant == EXACT:
        return lay_out(TensorInfo(tensor.name, tensor.shape, tensor.exact_type) for tensor in model.tensors)
    return plan_types(model, [Mix(quant, quant)])[quant]


def write_scratch_model(
    model: MappedModel,
    vocab: Metadata,
    types: str | Sequence[TensorInfo],
    path: Path,
    threads: int,
    *,
    kernels: Kernels = "ggml",
    imatrix: ImportanceMatrix | None = None,
    rounded: Mapping[str, Path] = MappingProxyType({}),
) -> None:
    """`types` is a standard quant, `EXACT`, or each tensor with its type.

    Without a `vocab`, the file runs on token ids. `rounded` has the files of tensors that are quantized
    already.
    """
    title = "Writing a scratch file"
    if isinstance(types, str):
        title += f" in {types}"
        types = tensors_in(model, types)
    header = Header({**(vocab or bare_vocabulary(model)), **model.metadata}, tuple(types))
    reuse = {}
    for name, file in rounded.items():
        reuse[path, name] = partial(read_range, file)
    write_files(
        model,
        {path: header},
        threads=threads,
        kernels=kernels,
        imatrix=imatrix,
        reuse=reuse,
        title=title,
        hashed=False,
    )

"""Which type llama.cpp gives each tensor, read from the log of its dry run. For use in a child process."""

import ctypes
import os
import re
from collections.abc import Mapping
from pathlib import Path

from ..core.errors import SourceError
from ..formats.header import Header, Metadata, TensorInfo, lay_out
from ..formats.output import write_header_only
from ..formats.quants import FILE_TYPES
from .library import captured_log, llama

# No mix produces this type, so a tensor that keeps it is one that llama.cpp leaves alone.
PLACEHOLDER_TYPE = "I8"
CONVERTED = re.compile(r"^\[ *\d+/ *\d+\] (\S+) +- \[.*MiB -> .*MiB \((\w+)\)$", re.MULTILINE)
FAILURE = re.compile(r"failed to quantize: (.*)")


def write_shapes(path: Path, metadata: Metadata, shapes: Mapping[str, tuple[int, ...]]) -> None:
    """A model's header, and a hole in place of its data."""
    header = Header(metadata, lay_out(TensorInfo(*tensor, PLACEHOLDER_TYPE) for tensor in shapes.items()))
    write_header_only(path, header)


def mix_types(shapes_file: Path, mix: str, with_imatrix: bool) -> dict[str, str]:
    """The type of each tensor that llama.cpp quantizes."""
    params = llama().llama_model_quantize_default_params()
    params.ftype = FILE_TYPES[mix]
    if with_imatrix:
        # The rules ask only whether there is one.
        params.imatrix = ctypes.cast((llama().llama_model_imatrix_data * 1)(), ctypes.c_void_p)
    return _dry_run(shapes_file, params, mix)


def fitted_types(shapes_file: Path, tensor_type: str) -> dict[str, str]:
    """For each tensor that llama.cpp quantizes: `tensor_type`, or its fallback if the rows do not fit."""
    params = llama().llama_model_quantize_default_params()
    params.ftype = FILE_TYPES["Q8_0"]
    overrides = (llama().llama_model_tensor_override * 2)(
        (b".", getattr(llama(), f"GGML_TYPE_{tensor_type}"))
    )
    params.tt_overrides = ctypes.cast(overrides, ctypes.c_void_p)
    return _dry_run(shapes_file, params, tensor_type)


def _dry_run(shapes_file: Path, params: ctypes.Structure, wanted: str) -> dict[str, str]:
    params.dry_run = True
    with captured_log() as pieces:
        status = llama().llama_model_quantize(bytes(shapes_file), os.devnull.encode(), ctypes.byref(params))
    log = "".join(pieces)
    if status:
        raise SourceError(
            f"llama.cpp cannot make {wanted} of this model: {' '.join(FAILURE.findall(log))}.",
            "Choose another quant or a newer --runtime; if all fail, check the model's config.json.",
        )
    converted = CONVERTED.findall(log)
    if not converted:  # Else every tensor would quietly stay F32.
        raise SourceError(
            f"llama.cpp's dry run names no tensor to convert to {wanted}.",
            "The log of this runtime has changed. Put `--runtime pin` first, so that the pin produces.",
        )
    return {name: tensor_type.upper() for name, tensor_type in converted}

"""A model or a projector from llama.cpp's script. Every later stage treats the model as any other."""

from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...core import events
from ...core.digests import digest_of
from ...core.errors import SourceError
from ...core.files import scratch_folder
from ...core.overlay import AdaptedFiles
from ...core.source import SourceFiles, read_range
from ...formats.header import Header, TensorInfo
from ...formats.header_reader import read_header
from ...formats.mapped import MappedModel, MappedTensor, model_kind
from ...formats.tensor_types import block_weights, byte_count
from ...runtime.architectures import require_architecture
from ...runtime.ggml import dequantize
from ...runtime.script import Script
from ..checkpoint.parts import has_prediction_layers
from ..checkpoint.pooling import refuse_dense_modules
from ..checkpoint.select import weight_files
from .staging import lossless_type, settings_files, stage, write_image_settings

SCRIPT_OUTPUT = "script.gguf"
KEPT_KEYS = ("general.architecture", "tokenizer.ggml.token_type_count")


def script_inputs(script: Script, files: SourceFiles) -> str:
    """A hash of all but the weights that the script's tensors may depend on."""
    names = [name for name in settings_files(files.sizes) if name.endswith("config.json")]
    names = [name for name in names if name not in ("tokenizer_config.json", "generation_config.json")]
    return digest_of(script.version, {name: files.digest(name) for name in names})


def script_model(script: Script, files: SourceFiles, scratch: Path, *, header_only: bool) -> MappedModel:
    """With `header_only`, nothing is downloaded, and the tensors cannot be read."""
    refuse_dense_modules(files)
    stored = lossless_type(files)
    model = _script_model(script, files, scratch / SCRIPT_OUTPUT, stored, header_only=header_only)
    if not isinstance(files, AdaptedFiles):
        return model
    path = scratch / f"base-{SCRIPT_OUTPUT}"
    base = partial(_script_model, script, files.base, path, stored, header_only=header_only)
    return replace(model, base=cache(base))


def _script_model(
    script: Script, files: SourceFiles, path: Path, stored: str, *, header_only: bool
) -> MappedModel:
    header = _run(script, files, path, "--outtype", stored.lower(), header_only=header_only)
    architecture = header.get("general.architecture")
    if header_only:
        require_architecture(architecture)
    embedding = next((t for t in header.tensors if t.name == "token_embd.weight"), None)
    if not embedding:
        raise SourceError(
            f"llama.cpp's script gave {files.label} no token embedding.", "It is not a text model."
        )
    origin = script_inputs(script, files)[:16]
    return MappedModel(
        kind=model_kind(header),
        metadata={
            key: value
            for key, value in header.metadata.items()
            if key in KEPT_KEYS or not key.startswith(("general.", "tokenizer."))
        },
        tensors=tuple(_mapped(path, header, info, stored, origin) for info in header.tensors),
        embedding_rows=embedding.shape[0],
        scripted=True,
        weight_files=weight_files(files),
        notes=(f"The tensors were mapped by llama.cpp's convert_hf_to_gguf.py ({script.version}).",),
    )


def write_projector(
    script: Script, files: SourceFiles, name: str, path: Path, tensor_type: str, *, header_only: bool
) -> Header:
    """The header has the model's `name`, and not that of the source's folder."""
    options = ("--mmproj", "--outtype", tensor_type.lower())
    return _run(script, files, path, *options, header_only=header_only, name=name)


def _run(
    script: Script, files: SourceFiles, path: Path, *options: str, header_only: bool, name: str = ""
) -> Header:
    title = "Asking llama.cpp's script for its tensors" if header_only else "Running llama.cpp's script"
    with events.step(title), scratch_folder(path.parent) as folder:
        # The script takes the model's name from its folder's.
        checkpoint = folder / "source" / (name or files.label).rpartition("/")[2]
        stage(files, checkpoint, header_only=header_only)
        if "--mmproj" in options:
            write_image_settings(files, checkpoint)
        script.run(
            checkpoint,
            folder / "mmproj-out.gguf",
            *options,
            header_only=header_only,
            has_mtp=has_prediction_layers(files),
        )
        (folder / "mmproj-out.gguf").replace(path)
    return read_header(path)


def _mapped(path: Path, header: Header, info: TensorInfo, stored: str, origin: str) -> MappedTensor:
    packed = partial(
        _packed_rows, path, header.data_start + info.offset, byte_count(info.type, info.shape[-1])
    )

    def read(start: int, stop: int) -> NDArray[Any]:
        return dequantize(info.type, packed(start, stop).ravel()).reshape(stop - start, -1)

    return MappedTensor(
        name=info.name,
        shape=info.shape,
        derivation=f"{info.name} of llama.cpp's script, with inputs {origin}",
        read=read,
        # Where the script departs from the type that it was asked for, the runtime needs that.
        fixed_type=info.type if info.type != stored and len(info.shape) > 1 else None,
        read_packed=packed if block_weights(info.type) > 1 else None,
    )


def _packed_rows(path: Path, offset: int, row_bytes: int, start: int, stop: int) -> NDArray[np.uint8]:
    data = read_range(path, offset + start * row_bytes, (stop - start) * row_bytes)
    return np.frombuffer(data, np.uint8).reshape(stop - start, row_bytes)

"""The part of a source that llama.cpp's script may see: settings and weights, and no code."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ...core.documents import parse_json, read_text
from ...core.files import write_atomically, write_file
from ...core.source import SourceFiles
from ..checkpoint.containers import container_of, read_stored
from ..checkpoint.images import IMAGE_SETTINGS, image_settings
from ..checkpoint.safetensors_header import LENGTH_BYTES
from ..checkpoint.select import weight_files
from .restated import needs_restating, write_restated

# They name classes for transformers to import, which may lie in another repository.
CODE_KEYS = ("auto_map", "custom_pipelines")
TOKENIZER_DATA = ("tokenizer.model",)


def settings_files(names: Iterable[str]) -> tuple[str, ...]:
    """Some of the script's classes look up a token's id, so the tokenizer's data is among them."""
    return tuple(
        name
        for name in sorted(names)
        if name in TOKENIZER_DATA
        or (
            name.endswith(".json")
            and not name.endswith(".index.json")
            and ("/" not in name or "Pooling/" in name)
        )
    )


def write_settings(files: SourceFiles, folder: Path) -> None:
    """Without the keys that name code."""
    for name in (
        *settings_files(files.sizes),
        *(name for name in files.sizes if name == "chat_template.jinja"),
    ):
        data = files.read(name)
        if name.endswith(".json"):
            data = json.dumps(_without_code(parse_json(read_text(files, name), name))).encode()
        write_atomically(folder / name, data)


def stage(files: SourceFiles, folder: Path, *, header_only: bool) -> None:
    """With `header_only`, safetensors files have their real header, and a hole in place of the data."""
    weights = weight_files(files)
    index = container_of(weights[0]).index_name
    indexes = [index] if len(weights) > 1 and index in files.sizes else []
    write_settings(files, folder)
    if needs_restating(files):
        write_restated(files, folder, header_only=header_only)
        return
    for name in (*indexes, *weights):
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".json"):
            path.write_text(json.dumps(_without_code(parse_json(read_text(files, name), name))))
        elif header_only and name.endswith(".safetensors"):
            length = int.from_bytes(files.read(name, 0, LENGTH_BYTES), "little")
            write_file(path, files.read(name, 0, LENGTH_BYTES + length))
            os.truncate(path, files.sizes[name])
        else:
            path.symlink_to(files.fetch(name).resolve())


def write_image_settings(files: SourceFiles, folder: Path) -> None:
    """The script knows no defaults."""
    write_atomically(folder / IMAGE_SETTINGS, json.dumps(_without_code(image_settings(files))).encode())


def lossless_type(files: SourceFiles) -> str:
    """The narrowest type that holds the source's matrices as they are."""
    if needs_restating(files):
        return "F32"
    matrices = (tensor for tensor in read_stored(files, weight_files(files)) if len(tensor.shape) > 1)
    floats = {tensor.dtype for tensor in matrices} & {"F64", "F32", "F16", "BF16"}
    return floats.pop() if floats in ({"BF16"}, {"F16"}) else "F32"


def _without_code(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_code(item) for key, item in value.items() if key not in CODE_KEYS}
    return value

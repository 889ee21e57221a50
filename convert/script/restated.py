"""A plain checkpoint for llama.cpp's script, from a source that it would misread or refuse.

Those are adapters, MLX's layouts and some packings. They are read here, as for any native mapping.
"""

import json
import math
import os
import re
from pathlib import Path

import numpy as np

from ...core.documents import read_json
from ...core.errors import SourceError
from ...core.files import write_atomically, writing
from ...core.overlay import AdaptedFiles
from ...core.source import SourceFiles
from ...formats.mapped import CHUNK_WEIGHTS
from ..checkpoint import mlx_layout
from ..checkpoint.containers import read_stored
from ..checkpoint.lazy import Lazy
from ..checkpoint.merged import MergedWeights, open_weights
from ..checkpoint.packing import SIDE_FILES, read_packings
from ..checkpoint.safetensors_header import LENGTH_BYTES
from ..checkpoint.select import weight_files
from ..checkpoint.stored import DTYPES
from ..checkpoint.weights import PREFIXES, Weights, plain_name

READ_BY_THE_SCRIPT = {"FP8", "FP4", "MXFP4", "int8", "packed integers"}
PACKING_KEYS = ("quantization", "quantization_config", "compression_config")
FLOATS = ("F32", "F16", "BF16")
# By its name, each tensor's values and the type in which they are written.
Plain = dict[str, tuple[Lazy, str]]


def needs_restating(files: SourceFiles) -> bool:
    packings = {packing.name for packing in read_packings(files, read_json(files, "config.json"))}
    if isinstance(files, AdaptedFiles) or not packings <= READ_BY_THE_SCRIPT:
        return True
    stored = {plain_name(tensor.name): tensor for tensor in read_stored(files, weight_files(files))}
    return mlx_layout.renamed(stored) != stored or bool(mlx_layout.restorers(stored))


def write_restated(files: SourceFiles, folder: Path, *, header_only: bool) -> None:
    """The `folder` has the source's settings already. With `header_only`, the data is a hole."""
    weights = open_weights(files, weight_files(files))
    _write_safetensors(folder / "model.safetensors", _plain_tensors(weights), header_only=header_only)
    config = json.loads((folder / "config.json").read_bytes())
    text = config.get("text_config") or config
    for key in PACKING_KEYS:
        config.pop(key, None)
        text.pop(key, None)
    if isinstance(weights, MergedWeights):
        text["vocab_size"] = weights.embedding_rows or text.get("vocab_size")
        if weights.unties:
            config["tie_word_embeddings"] = text["tie_word_embeddings"] = False
    write_atomically(folder / "config.json", json.dumps(config).encode())
    for name in SIDE_FILES:
        (folder / name).unlink(missing_ok=True)


def _plain_tensors(weights: Weights) -> Plain:
    tensors: Plain = {}
    if weights.has("lm_head.weight") and "lm_head.weight" not in weights.stored:
        tensors["lm_head.weight"] = weights.take("lm_head.weight"), "F32"
    weights.skip_zero_biases()
    # A weight goes first, and takes its scales along.
    for name in sorted(weights.stored, key=lambda name: not re.search(r"(weight|_packed|_blocks)$", name)):
        if name not in weights.unused:
            continue
        stored = weights.stored[name]
        prefix = found[0] if (found := PREFIXES.match(stored.name)) else ""
        meant = re.sub("(_packed|_blocks)$", "", name).replace(".qweight", ".weight")
        meant = meant.replace(".embed_q.", ".kv_b_proj.")
        is_table_of_ids = stored.dtype in ("I64", "I32", "BOOL") and meant == name
        tensor = weights.raw(name, (stored.dtype,)) if is_table_of_ids else weights.take(meant)
        is_unchanged = is_table_of_ids or (tensor.derivation == stored.name and stored.dtype in FLOATS)
        tensors[prefix + meant] = tensor, stored.dtype if is_unchanged else "F32"
    if weights.unused:
        raise SourceError(
            f"The adapter's {next(iter(weights.unused.values())).name:.200} has no place in its base.",
            "It was trained on another model: name that with --base.",
        )
    return tensors


def _write_safetensors(path: Path, tensors: Plain, *, header_only: bool) -> None:
    entries, size = {}, 0
    for name, (tensor, dtype) in tensors.items():
        end = size + math.prod(tensor.shape) * DTYPES[dtype].itemsize
        entries[name] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": [size, end]}
        size = end
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % LENGTH_BYTES)
    with writing(path), path.open("wb") as file:
        file.write(len(header).to_bytes(LENGTH_BYTES, "little") + header)
        for tensor, dtype in () if header_only else tensors.values():
            rows, stride = math.prod(tensor.shape[:-1]), max(1, CHUNK_WEIGHTS // tensor.shape[-1])
            for start in range(0, rows, stride):
                file.write(np.asarray(tensor.read(start, min(start + stride, rows)), DTYPES[dtype]).tobytes())
    os.truncate(path, LENGTH_BYTES + len(header) + size)

"""A part of a large checkpoint as a small checkpoint of its own, which transformers can load.

The excerpt holds the source's bytes under the source's names, still packed if they were. Only the numbers of
the layers change.
"""

import json
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ...convert.checkpoint.adapter import LAYER, AdaptedFiles, in_excerpt
from ...convert.checkpoint.containers import read_stored
from ...convert.checkpoint.defaults import resolve_config
from ...convert.checkpoint.select import config_files, embedding_rows
from ...convert.checkpoint.stored import Stored
from ...convert.checkpoint.weights import NOT_TEXT, OTHER_SENSES, plain_name
from ...convert.lora import write_lora
from ...convert.mapping.families import text_config
from ...core.documents import read_json
from ...core.files import write_atomically, writing
from ...core.overlay import OverlaidFiles, places_in
from ...core.source import FolderFiles, SourceFiles
from ...formats.mapped import CHUNK_WEIGHTS, MappedModel, MappedTensor
from ...formats.output import Output
from ...formats.source_card import README
from .plan import BLOCK, Part

EXPERT = re.compile(r"\.experts\.(\d+)\.")
BY_EXPERT = re.compile(r"\.experts\.\D|\.(gate|router|router\.proj)\.(weight|bias|e_score|per_expert)")
BY_TOKEN = re.compile(r"embed_tokens|(word|tok)_embeddings|^(wte|lm_head|shared)\.")
# The hyperparameters that count, or list, what the excerpt cuts.
COUNTING_KEYS = re.compile(
    r".*(block_count|vocab_size|expert_count|shared_kv_layers|_pattern|recurrent_layers|attention_interval)"
)


def write_excerpt(model: MappedModel, files: SourceFiles, part: Part, folder: Path) -> SourceFiles:
    if isinstance(files, AdaptedFiles):
        rows = embedding_rows(files.base) or model.embedding_rows
        base = write_excerpt(
            replace(model, embedding_rows=rows), files.base, replace(part, vocabulary=rows), folder
        )
        return replace(files, places=places_in(base), base=base, layers=part.layers)
    for name in (*config_files(files.sizes), *files.sizes.keys() & {README, "tokenizer.json"}):
        if not name.endswith(".index.json"):
            write_atomically(folder / name, files.read(name))
    written = read_json(files, "config.json")
    text = written["text_config"] if isinstance(written.get("text_config"), dict) else written
    text |= _config_changes(resolve_config(*text_config(written)).values | text, model, part)
    for key in {"quantization", "quantization_config"} & written.keys():  # MLX lists modules by name.
        written[key] = {
            new: value for name, value in written[key].items() if (new := in_excerpt(name, part.layers))
        }
    (folder / "config.json").write_text(json.dumps(written))
    kept = [
        (tensor, cut)
        for tensor in read_stored(files, model.weight_files)
        if (cut := _cut(tensor, model, part))
    ]
    _write_tensors(files, kept, folder / "model.safetensors")
    return OverlaidFiles(files.label, places_in(FolderFiles(folder)))


def write_towers(model: MappedModel, files: SourceFiles, path: Path) -> Path:
    """The source's tensors that are not the text model's, as they are."""
    stored = read_stored(files, model.weight_files)
    _write_tensors(
        files, [(each, each) for each in stored if re.fullmatch(OTHER_SENSES, plain_name(each.name))], path
    )
    return path


def _write_tensors(files: SourceFiles, kept: Sequence[tuple[Stored, Stored]], path: Path) -> None:
    """Each tensor comes with the name and the shape that it is cut to."""
    with writing(path.parent), path.open("wb") as file:
        file.write(_safetensors_header([cut for _, cut in kept]))
        for tensor, cut in kept:
            file.writelines(_leading_bytes(files, tensor, cut.shape))


def bound_to(model: MappedModel, excerpt: MappedModel, part: Part) -> MappedModel:
    """The excerpt's layout, filled with the whole model's keys and tensors. Those are what must be proved."""
    lists = {key for key, value in model.metadata.items() if _lists_layers(value.data, model)}
    own = {
        key for key in (*model.metadata, *excerpt.metadata) if COUNTING_KEYS.fullmatch(key) or key in lists
    }
    metadata = {key: value for key, value in model.metadata.items() if key not in own}
    metadata |= {key: value for key, value in excerpt.metadata.items() if key in own}
    whole = {tensor.name: tensor for tensor in model.tensors}
    tensors = []
    for tensor in excerpt.tensors:
        original = whole.get(BLOCK.sub(lambda block: f"blk.{part.layers[int(block[1])]}.", tensor.name))
        if original:
            tensors.append(tensor if original.depends_on_depth else _leading_part(original, tensor))
    return replace(excerpt, metadata=metadata, tensors=tuple(tensors))


def lora_excerpt(lora: Path, model: MappedModel, part: Part, path: Path) -> Path:
    """The file's own factors, for these layers."""
    factors = {}
    for name, tensor in Output("", (lora,)).tensors.items():
        block = BLOCK.search(name)
        if not block or int(block[1]) in part.layers:
            renamed = BLOCK.sub(lambda old: f"blk.{part.layers.index(int(old[1]))}.", name)
            factors[renamed] = np.frombuffer(tensor.read(0, tensor.info.shape[0]), np.float32).reshape(
                tensor.info.shape
            )
    write_lora(path, model, {}, factors)
    return path


def _lists_layers(value: object, model: MappedModel) -> bool:
    return isinstance(value, tuple) and len(value) == model.setting("block_count")


def _config_changes(config: dict[str, Any], model: MappedModel, part: Part) -> dict[str, Any]:
    """New values for those of these settings that the config has."""
    layers = part.layers
    encoder_layers = model.setting("block_count")
    sharing_from = encoder_layers - (config.get("num_kv_shared_layers") or 0)
    by_layer = {int(layer): change for layer, change in (config.get("per_layer_config") or {}).items()}
    changes: dict[str, Any] = {
        **dict.fromkeys(
            ["num_hidden_layers", "n_layer", "num_layers"], sum(n < encoder_layers for n in layers)
        ),
        **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], part.experts or None),
        **dict.fromkeys(["vocab_size", "vocab_size_per_layer_input"], part.vocabulary),
        "num_decoder_layers": sum(n < model.setting("decoder_block_count", 0) for n in layers) or None,
        "first_k_dense_replace": sum(n < (config.get("first_k_dense_replace") or 0) for n in layers),
        "num_kv_shared_layers": sum(n >= sharing_from for n in layers),
        "n_group": model.setting("expert_group_count"),
        "topk_group": model.setting("expert_group_used_count"),
        "per_layer_config": {new: by_layer[old] for new, old in enumerate(layers) if old in by_layer},
    }
    for key, values in config.items():
        if "layer" in key and isinstance(values, list) and len(values) >= encoder_layers:
            changes[key] = [values[n] for n in layers]
    if (config.get("pad_token_id") or 0) >= part.vocabulary:
        changes["pad_token_id"] = None
    return {key: value for key, value in changes.items() if key in config}


def _cut(tensor: Stored, model: MappedModel, part: Part) -> Stored | None:
    """The tensor's name and shape in the excerpt, if it belongs there."""
    name = plain_name(tensor.name)
    shape = list(tensor.shape)
    layer = LAYER.search(name)
    expert = EXPERT.search(name)
    if NOT_TEXT.fullmatch(name) or (layer and int(layer[2]) not in part.layers):
        return None
    if expert and int(expert[1]) >= part.experts:
        return None
    if BY_EXPERT.search(name) and shape[:1] == [model.setting("expert_count")]:
        shape[0] = part.experts
    if BY_TOKEN.search(name) and shape[:1] == [model.embedding_rows]:
        shape[0] = part.vocabulary
    # Gemma 4 keeps an embedding for each layer side by side. Any of them serves the proof.
    for table, axis in (("embed_tokens_per_layer.weight", 1), ("per_layer_model_projection.weight", 0)):
        if name == table:
            shape[axis] = len(part.layers) * model.setting("embedding_length_per_layer_input")
    return replace(tensor, name=in_excerpt(tensor.name, part.layers) or "", shape=tuple(shape))


def _safetensors_header(tensors: Sequence[Stored]) -> bytes:
    entries, offset = {}, 0
    for tensor in tensors:
        span = [offset, offset := offset + tensor.size]
        entries[tensor.name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": span}
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _leading_bytes(files: SourceFiles, tensor: Stored, shape: tuple[int, ...]) -> Iterator[bytes]:
    values = tensor.lazy(files)
    rows = math.prod(shape[:-1])
    width = (shape or (1,))[-1]
    stride = max(1, CHUNK_WEIGHTS // max(1, values.shape[-1]))
    for start in range(0, rows if width else 0, stride):
        yield values.read(start, min(start + stride, rows))[:, :width].tobytes()


def _leading_part(original: MappedTensor, small: MappedTensor) -> MappedTensor:
    def read(start: int, stop: int) -> Any:
        return np.ascontiguousarray(original.read(start, stop)[:, : small.shape[-1]])

    return MappedTensor(small.name, small.shape, original.derivation, read)

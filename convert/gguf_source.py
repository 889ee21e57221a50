"""A GGUF file as a source: its tensors as a mapped model, and its header as a checkpoint's files."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np
import yaml
from numpy.typing import NDArray

from ..core.errors import SourceError
from ..core.overlay import MadeFiles
from ..formats.gguf_set import RELEASED_TYPES, GgufSet
from ..formats.header import Header, Metadata, TensorInfo
from ..formats.mapped import MappedModel, MappedTensor, model_kind
from ..formats.sampling import SAMPLING_PREFIX
from ..formats.source_card import README
from ..formats.tensor_types import block_weights, byte_count
from ..formats.vocab import TEMPLATE, id_key
from ..runtime.ggml import dequantize
from .checkpoint.generation import GENERATION_CONFIG, SAMPLING, SUPPRESSED

# These belong to the model, although their names say otherwise.
MODEL_KEYS = ("general.architecture", "general.tensor_extra", "tokenizer.ggml.token_type_count")
OTHER_KEYS = ("general.", "tokenizer.", "quantize.", "split.", "ggufpress.", "custom.")
HALF_TYPES = {"F16": np.float16, "BF16": ml_dtypes.bfloat16}
# By the name in a card's front matter.
CARD_KEYS = {
    "license": "general.license",
    "license_name": "general.license.name",
    "license_link": "general.license.link",
    "language": "general.languages",
    "tags": "general.tags",
}


def map_gguf(gguf: GgufSet, origin: str = "the source's GGUF file") -> MappedModel:
    """Needs only the headers. `origin` goes into each tensor's derivation."""
    embedding = next((t for t in gguf.header.tensors if t.name == "token_embd.weight"), None)
    if not embedding:
        raise SourceError(f"{gguf.file_name} has no token embedding.", "Name a file of a whole text model.")
    tensors = []
    for name, header in zip(gguf.names, gguf.headers, strict=True):
        for info in header.tensors:
            read = partial(_stored_rows, partial(gguf.files.read, name), header.data_start, info)
            tensors.append(
                MappedTensor(
                    name=info.name,
                    shape=info.shape,
                    derivation=f"{info.name} of {origin}",
                    read=partial(_decoded_rows, read, info.type),
                    fixed_type=info.type if _must_stay(gguf, info) else None,
                    read_packed=read if _must_stay(gguf, info) and block_weights(info.type) > 1 else None,
                )
            )
    return MappedModel(
        kind=model_kind(gguf.header),
        metadata={
            key: value
            for key, value in gguf.header.metadata.items()
            if key.startswith(MODEL_KEYS) or not key.startswith(OTHER_KEYS)
        },
        tensors=tuple(tensors),
        embedding_rows=embedding.shape[0],
        weight_files=gguf.names,
    )


def _must_stay(gguf: GgufSet, info: TensorInfo) -> bool:
    """Where a converter departs from the type that it was asked for, the runtime needs that."""
    if len(info.shape) == 1 or info.type == gguf.precision:
        return False
    return not gguf.is_quantized or info.type in ("F32", "I32", *RELEASED_TYPES)


def _stored_rows(
    read: Callable[[int, int], bytes], data_start: int, info: TensorInfo, start: int, stop: int
) -> NDArray[np.uint8]:
    row = byte_count(info.type, info.shape[-1])
    data = read(data_start + info.offset + start * row, (stop - start) * row)
    return np.frombuffer(data, np.uint8).reshape(stop - start, row)


def _decoded_rows(
    read: Callable[[int, int], NDArray[np.uint8]], tensor_type: str, start: int, stop: int
) -> NDArray[Any]:
    if tensor_type in HALF_TYPES:
        return np.asarray(read(start, stop).view(HALF_TYPES[tensor_type]))
    return dequantize(tensor_type, read(start, stop).ravel()).reshape(stop - start, -1)


def settings_of_header(gguf: GgufSet) -> MadeFiles:
    """The card's front matter, the defaults for generation and the template, as a checkpoint has them."""
    header = gguf.header
    card = {name: header.get(key) for name, key in CARD_KEYS.items() if header.get(key)}
    files = {
        README: f"---\n{yaml.safe_dump(json.loads(json.dumps(card)))}---\n",
        GENERATION_CONFIG: json.dumps(_generation_config(header)),
    }
    if isinstance(header.get(TEMPLATE), str):
        files["chat_template.jinja"] = header.get(TEMPLATE)
    return MadeFiles(gguf.file_name, {name: text.encode(errors="replace") for name, text in files.items()})


def _generation_config(header: Header) -> dict[str, Any]:
    config = {
        key.removeprefix(SAMPLING_PREFIX): value.data for key, value in sampling_of(header.metadata).items()
    }
    config |= {name: config[key] for name, key in SAMPLING.items() if key in config}
    ends = [header.get(id_key(role)) for role in ("eos", "eot", "eom")]
    return config | {
        "eos_token_id": [token for token in ends if token is not None],
        "suppress_tokens": header.get(SUPPRESSED),
    }


def sampling_of(metadata: Metadata) -> Metadata:
    return {key: value for key, value in metadata.items() if key.startswith(SAMPLING_PREFIX)}

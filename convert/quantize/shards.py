"""The files of one mix: a single GGUF, or llama.cpp's standard shards."""

from collections.abc import Sequence

from gguf.constants import GGML_QUANT_VERSION
from gguf.constants import GGUFValueType as Kind

from ...core.errors import UsageError
from ...formats.header import (
    Header,
    Metadata,
    TensorInfo,
    Value,
    aligned,
    encode_entry,
    encode_tensor_info,
    i32,
    lay_out,
    u32,
)
from ...formats.quants import FILE_TYPES
from .plan import Mix

# The largest file that the Hub recommends. Below it a single file is better: Ollama cannot pull shards.
DEFAULT_SPLIT_SIZE = 200 * 10**9
PREAMBLE_BYTES = 24  # The magic, the version and two counts.


def plan_files(
    stem: str,
    mix: Mix,
    metadata: Metadata,
    tensors: Sequence[TensorInfo],
    *,
    split_size: int | None,
    bare_first_shard: bool = False,
) -> dict[str, Header]:
    """File names with their headers. With a bare first shard, a new header is a small download."""
    limit = split_size or DEFAULT_SPLIT_SIZE
    metadata = {key: value for key, value in metadata.items() if not key.startswith("split.")}
    metadata |= {
        "general.file_type": u32(FILE_TYPES[mix.base]),
        "general.quantization_version": u32(GGML_QUANT_VERSION),
    }
    if mix.size or mix.copied:  # It is none of llama.cpp's mixes, and llama.cpp does without the key.
        del metadata["general.file_type"]
    metadata_size = _entries_size(metadata)
    whole = aligned(PREAMBLE_BYTES + metadata_size + sum(len(encode_tensor_info(t)) for t in tensors))
    if not bare_first_shard and whole + sum(aligned(tensor.size) for tensor in tensors) <= limit:
        return {f"{stem}-{mix.name}.gguf": Header(metadata, lay_out(tensors))}
    shards = _fill_shards(mix, metadata_size, tensors, limit, bare_first_shard)
    return {
        f"{stem}-{mix.name}-{index + 1:05}-of-{len(shards):05}.gguf": Header(
            {**({} if index else metadata), **_split_keys(index, len(shards), len(tensors))}, lay_out(shard)
        )
        for index, shard in enumerate(shards)
    }


def _split_keys(index: int, shards: int, tensors: int) -> Metadata:
    return {
        "split.no": Value(Kind.UINT16, index),
        "split.count": Value(Kind.UINT16, shards),
        "split.tensors.count": i32(tensors),
    }


def _entries_size(metadata: Metadata) -> int:
    return sum(len(encode_entry(key, value)) for key, value in metadata.items())


def _fill_shards(
    mix: Mix, metadata_size: int, tensors: Sequence[TensorInfo], limit: int, bare_first_shard: bool
) -> list[list[TensorInfo]]:
    empty = PREAMBLE_BYTES + _entries_size(_split_keys(0, 0, 0))
    # llama.cpp cannot split a tensor or the metadata, so the largest of them sets the least size.
    parts = {t.name: aligned(empty + len(encode_tensor_info(t))) + aligned(t.size) for t in tensors}
    parts["the metadata"] = aligned(empty + metadata_size)
    largest = max(parts, key=parts.__getitem__)
    if parts[largest] > limit:
        raise UsageError(
            f"In {mix.name}, {largest} alone needs a shard of {parts[largest]:,} bytes, "
            f"and the split size is {limit:,}.",
            f"Raise --split-size to {-(-parts[largest] // 10**6)}M or more.",
        )
    shards: list[list[TensorInfo]] = [[]]
    header, data = empty + metadata_size, 0
    for tensor in tensors:
        entry = len(encode_tensor_info(tensor))
        size = aligned(tensor.size)
        if aligned(header + entry) + data + size > limit or (bare_first_shard and len(shards) == 1):
            shards.append([])
            header, data = empty, 0
        shards[-1].append(tensor)
        header, data = header + entry, data + size
    return shards

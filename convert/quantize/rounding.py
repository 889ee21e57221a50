"""Compensated rounding of a whole model. Each finished tensor is a file, which a killed run finds again."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from functools import partial
from itertools import groupby
from pathlib import Path

import numpy as np

from ...core.events import step
from ...core.files import write_atomically
from ...formats.header import TensorInfo
from ...formats.imatrix import ImportanceMatrix
from ...formats.mapped import MappedModel, MappedTensor
from ...formats.moments import Moments
from ...formats.quants import UNQUANTIZED
from ...runtime import ggml
from ...runtime.ggml import Bytes
from .compensated import Factor, grouping, round_rows
from .coverage import EXEMPT_TENSORS, usable_importance
from .encode import Quantizer, checked_rows, encode_chunk, require_finite
from .pool import run_in_order
from .sampled import SampledKernels
from .write import Kernels, choose_quantizer

# ggml's quantizers for these take no importance values, and ggufpress does not know their grids.
PLAIN_TYPES = (*UNQUANTIZED, "MXFP4", "TQ1_0", "TQ2_0", "Q1_0", "Q2_0")
# With fewer inputs than columns the moments say little, and ggml's own rounding does as well.
TOKENS_PER_COLUMN = 1
CHUNKS_AT_ONCE = 4


def compensated_tensors(
    model: MappedModel, imatrix: ImportanceMatrix, infos: Iterable[TensorInfo]
) -> list[TensorInfo]:
    """Those that compensated rounding applies to. Embeddings are among them only if they are the head too."""
    covered = {*usable_importance(model, imatrix).keys() - EXEMPT_TENSORS, model.head}
    exact = {tensor.name: tensor.grid_type for tensor in model.tensors}
    return [
        info for info in infos if info.name in covered and info.type not in (*PLAIN_TYPES, exact[info.name])
    ]


def moments_size(model: MappedModel) -> int:
    """The most disk that they take. Tensors that share their inputs need less."""
    matrices = [tensor for tensor in model.tensors if len(tensor.shape) > 1]
    return sum(4 * tensor.rows // tensor.rows_per_matrix * tensor.shape[-1] ** 2 for tensor in matrices)


def rounded_path(folder: Path, info: TensorInfo) -> Path:
    return folder / f"{info.name}.{info.type}"


def round_tensors(
    model: MappedModel,
    infos: Collection[TensorInfo],
    imatrix: ImportanceMatrix,
    moments: Moments,
    *,
    threads: int,
    kernels: Kernels,
) -> None:
    """Put each one that is not there yet beside the moments."""
    paths: dict[str, dict[str, Path]] = defaultdict(dict)
    for info in infos:
        path = rounded_path(moments.folder, info)
        if not path.exists():
            paths[info.name][info.type] = path
    quantizer = choose_quantizer(model, kernels, SampledKernels())
    tasks = [
        partial(_round_tensor, tensor, paths[tensor.name], imatrix, moments, quantizer)
        for tensor in model.tensors
        if tensor.name in paths
    ]
    with step("Rounding with compensation", len(tasks)) as advance:
        for _ in run_in_order(tasks, threads):
            advance(1)


def _round_tensor(
    tensor: MappedTensor,
    paths: Mapping[str, Path],
    imatrix: ImportanceMatrix,
    moments: Moments,
    quantizer: Quantizer,
) -> None:
    # The head has moments, and no entry in the matrix.
    width = tensor.shape[-1]
    seen = imatrix.entries.get(tensor.name)
    importance = seen.importance().reshape(-1, width) if seen else None
    pieces: dict[str, list[Bytes]] = {tensor_type: [] for tensor_type in paths}
    for matrix, spans in groupby(tensor.chunks(), key=lambda span: span[0] // tensor.rows_per_matrix):
        chunks = list(spans)
        tokens = seen.counts[matrix] if seen else imatrix.chunk_count * imatrix.chunk_size
        if tokens < TOKENS_PER_COLUMN * width or not moments.has(tensor.name, matrix):
            for span in chunks:
                for tensor_type, data in encode_chunk(tensor, span, paths, importance, quantizer).items():
                    pieces[tensor_type].append(data)
            continue
        for _, alike in groupby(sorted(paths, key=grouping), key=grouping):
            types = list(alike)
            factor = Factor.of(moments.read(tensor.name, matrix, width), types[0])
            for first in range(0, len(chunks), CHUNKS_AT_ONCE):
                some = chunks[first : first + CHUNKS_AT_ONCE]
                rows = np.concatenate([ggml.widen(checked_rows(tensor, span, types)) for span in some])
                for tensor_type in types:
                    pieces[tensor_type].append(round_rows(tensor_type, rows, factor, quantizer))
    for tensor_type, path in paths.items():
        data = np.concatenate(pieces[tensor_type])
        require_finite(tensor, tensor_type, data)
        write_atomically(path, data.tobytes())

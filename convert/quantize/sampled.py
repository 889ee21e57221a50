"""Our kernels at work in a build, with a sample of every chunk held against ggml's bytes."""

import math
import threading
import zlib
from collections import Counter, defaultdict
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...core.digests import digest_of, file_stamp
from ...core.errors import AccessError
from ...core.events import note
from ...core.files import write_atomically
from ...formats.tensor_types import block_weights, byte_count
from ...runtime import ggml
from ...runtime.choice import current_runtime
from ...runtime.ggml import Bytes, Floats
from .kernels.storage import kernel_root

SAMPLE_WEIGHTS = 512
# Fusing tips near ties either way: that can double one sample's error, and evens out over many.
FUSED_ERROR_RATIO = 1.1
FUSED_ERROR_SPREAD = 3
# ggml takes seconds to build the tables of IQ1 and IQ2. A type that quantizes fewer weights than this is held
# to the bytes that ggml once gave for a fixed probe instead.
SLOW_TO_START, SAMPLED_FROM_WEIGHTS = ("IQ1", "IQ2"), 1 << 28
PROBE_SHAPE = (32, 512)
FALLBACK = "Run again with --kernels ggml, and please report this with the name of your processor."


class SampledKernels:
    """A quantizer for several threads. Types without a kernel go to ggml."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._weights: Counter[tuple[str, bool]] = Counter()
        self._differing: dict[str, list[tuple[float, float]]] = defaultdict(list)

    def __call__(self, tensor_type: str, rows: NDArray[Any], importance: Floats | None) -> Bytes:
        if block_weights(tensor_type) == 1:  # F32, F16 and BF16 need not wait for numba's import.
            return ggml.quantize(tensor_type, rows)
        from .kernels import catalogue

        if not catalogue.has_kernel(tensor_type, importance is not None):
            return ggml.quantize(tensor_type, rows, importance)
        data = catalogue.quantize(tensor_type, rows, importance)
        if tensor_type.startswith(SLOW_TO_START):
            with self._lock:
                before = self._weights[tensor_type, importance is not None]
                self._weights[tensor_type, importance is not None] += rows.size
            if not before:
                self._probe(tensor_type, importance is not None)
            if before < SAMPLED_FROM_WEIGHTS:
                return data
        width = rows.shape[1]
        whole_row = importance is not None and tensor_type in catalogue.ROW_VARIANCE_TYPES
        count = width if whole_row else min(SAMPLE_WEIGHTS, width)
        # The place varies from chunk to chunk, and is the same in every run.
        block = zlib.crc32(data[:256].tobytes()) % (rows.size // block_weights(tensor_type))
        row, column = divmod(block * block_weights(tensor_type), width)
        column = min(column, width - count)
        start = byte_count(tensor_type, row * width + column)
        self._compare(
            tensor_type,
            rows[row : row + 1, column : column + count],
            None if importance is None else importance[column : column + count],
            data[start : start + byte_count(tensor_type, count)],
        )
        return data

    def finish(self) -> tuple[str, ...]:
        """What the report must disclose about the samples."""
        ratios = {}
        for tensor_type, errors in sorted(self._differing.items()):
            ours, theirs = (math.fsum(side) for side in zip(*errors, strict=True))
            ratios[tensor_type] = ours / theirs if theirs else 1 + ours
            if not ratios[tensor_type] <= FUSED_ERROR_RATIO + FUSED_ERROR_SPREAD / math.sqrt(len(errors)):
                raise AccessError(
                    f"The {tensor_type} kernel loses more than ggml's on this machine.", FALLBACK
                )
        if not ratios:
            return ()
        compared = ", ".join(f"{ratio:.3f} for {tensor_type}" for tensor_type, ratio in ratios.items())
        disclosure = (
            "This ggml was compiled with fused multiply-add, so some of its blocks differ from those of "
            f"other builds and of ggufpress. In such blocks the error is, relative to ggml's, {compared}."
        )
        note(disclosure)
        return (disclosure,)

    def _probe(self, tensor_type: str, weighted: bool) -> None:
        from .kernels import catalogue

        random = np.random.default_rng(0)
        rows = random.standard_t(5, PROBE_SHAPE).astype(np.float32)
        importance = random.lognormal(0, 2, PROBE_SHAPE[1]).astype(np.float32) if weighted else None
        ours = catalogue.quantize(tensor_type, rows, importance)
        stamp = file_stamp(current_runtime().ggml_library.stat())
        kept = kernel_root() / "probes" / digest_of(tensor_type, weighted, stamp)[:16]
        with suppress(OSError):
            if kept.read_bytes() == ours.tobytes():
                return
        for row, own in zip(rows, ours.reshape(len(rows), -1), strict=True):
            self._compare(tensor_type, row[None], importance, own)
        with suppress(OSError):
            write_atomically(kept, ggml.quantize(tensor_type, rows, importance).tobytes())

    def _compare(
        self, tensor_type: str, sample: NDArray[Any], importance: Floats | None, ours: Bytes
    ) -> None:
        if ggml.misplaces_groups(tensor_type, sample):
            return
        theirs = ggml.quantize(tensor_type, sample, importance)
        # A scale that overflows is the source's fault, and is refused as that.
        if np.array_equal(ours, theirs) or not ggml.is_finite(tensor_type, ours):
            return
        if not ggml.fuses_multiply_add():
            raise AccessError(
                f"The {tensor_type} kernel and ggml give other bytes on this machine.", FALLBACK
            )
        values = ggml.widen(sample)[0].astype(np.float64)
        weights = 1 if importance is None else importance
        errors = [(weights * (ggml.dequantize(tensor_type, d) - values) ** 2).sum() for d in (ours, theirs)]
        with self._lock:
            self._differing[tensor_type].append((errors[0], errors[1]))

"""A base model's tensors with an adapter merged in, a few rows at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from ...core.errors import SourceError
from ...core.overlay import AdaptedFiles
from ...core.source import SourceFiles
from ...formats.mapped import CHUNK_WEIGHTS
from .adapter import Adapter
from .lazy import Array, Lazy
from .packing import Packing
from .select import COMPLETE_COPY
from .weights import Weights

EMBEDDINGS = ("embed_tokens", "wte", "shared", "embeddings.word_embeddings", "embeddings.tok_embeddings")
HEAD = "lm_head"
FACTORS = ("lora_A.weight", "lora_B.weight")
EMBEDDING_FACTORS = ("lora_embedding_A", "lora_embedding_B")
MAGNITUDES, TOKEN_ROWS = "lora_magnitude_vector", "trainable_tokens_delta"
IN_ADAPTER = " of the adapter"


def open_weights(files: SourceFiles, names: Sequence[str], packing: Packing | None) -> Weights:
    if isinstance(files, AdaptedFiles):
        return MergedWeights(files, names, packing)
    return Weights(files, names, packing)


class MergedWeights(Weights):
    """Where the adapter changes only one of a tied embedding and head, the two are tied no longer."""

    def __init__(self, files: AdaptedFiles, names: Sequence[str], packing: Packing | None) -> None:
        super().__init__(files, names, packing)
        self.adapter = Adapter(files)
        self.unused |= {name + IN_ADAPTER: tensor for name, tensor in self.adapter.tensors.items()}
        self._embedding = next((name for name in EMBEDDINGS if Weights.has(self, f"{name}.weight")), HEAD)
        self._shares_head = not super().has(f"{HEAD}.weight")
        self._unties = self._shares_head and self._head_differs()
        if self._shares_head and not self._unties:
            self.skip(rf"{HEAD}\.(weight|lora_.*|{TOKEN_ROWS}){IN_ADAPTER}")

    @property
    def embedding_rows(self) -> int | None:
        """If the fine-tune has resized it."""
        saved = self.adapter.tensors.get(f"{self._embedding}.weight")
        if saved:
            return saved.shape[0]
        base = self.stored.get(f"{self._embedding}.weight")
        if base and f"{self._embedding}.{TOKEN_ROWS}" in self.adapter.tensors:
            return max(base.shape[0], 1 + max(self.adapter.trained_tokens(self._embedding), default=0))
        return None

    def has(self, name: str) -> bool:
        return super().has(name) or (self._unties and name == f"{HEAD}.weight")

    def take(self, name: str) -> Lazy:
        module = name.removesuffix(".weight")
        borrowed = self._unties and name == f"{HEAD}.weight"
        tensor = super().take(f"{self._embedding}.weight" if borrowed else name)
        under_adapter = borrowed and self._saves_shared_matrix
        saved = self._own(name) or (self._own(f"{self._embedding}.weight") if under_adapter else None)
        if saved:
            tensor = replace(saved, derivation=saved.derivation + IN_ADAPTER)
        # peft gives a tied head the rows that it trains in the embedding.
        owner = self._embedding if borrowed and f"{HEAD}.{TOKEN_ROWS}" not in self.adapter.tensors else module
        rows = self._own(f"{owner}.{TOKEN_ROWS}")
        if rows:
            tensor = _with_rows(tensor, self.adapter.trained_tokens(owner), rows)
        for names in (FACTORS, EMBEDDING_FACTORS):
            first, second = (self._own(f"{module}.{part}") for part in names)
            if first and second:
                transposed = names == EMBEDDING_FACTORS or self._is_transposed(tensor, first)
                scaling = self.adapter.scaling(f"{module}.{names[0]}")
                magnitudes = self._magnitudes(module)
                return _with_lora(tensor, first, second, scaling, magnitudes, transposed)
            lone = first or second
            if lone:
                raise SourceError(
                    f"The adapter has {lone.derivation:.200} without its other half.", COMPLETE_COPY
                )
        return tensor

    @property
    def _saves_shared_matrix(self) -> bool:
        """The matrix under an embedding's LoRA is the tied head's too.

        A copy that was trained whole is not.
        """
        saved = self.adapter.tensors.get(f"{self._embedding}.weight")
        return saved is not None and ".base_layer." in saved.name

    def _own(self, name: str) -> Lazy | None:
        self.unused.pop(name + IN_ADAPTER, None)
        return self.adapter.get(name)

    def _magnitudes(self, module: str) -> Lazy | None:
        if not self.adapter.settings.get("use_dora"):
            return None
        found = self._own(f"{module}.{MAGNITUDES}") or self._own(f"{module}.{MAGNITUDES}.weight")
        if not found:
            raise SourceError(f"The adapter uses DoRA, and lacks the magnitudes of {module}.", COMPLETE_COPY)
        return found

    def _is_transposed(self, tensor: Lazy, first: Lazy) -> bool:
        """GPT-2 stores a matrix with its inputs first."""
        if tensor.shape[0] == tensor.shape[-1]:
            return bool(self.adapter.settings.get("fan_in_fan_out"))
        return tensor.shape[0] == first.shape[-1]

    def _head_differs(self) -> bool:
        ends, held = (self._embedding, HEAD), self.adapter.tensors
        if any(name.startswith(f"{end}.lora_") for end in ends for name in held):
            return not self.adapter.settings.get("ensure_weight_tying")
        for part in ("weight", TOKEN_ROWS):
            embedding, head = (self.adapter.get(f"{end}.{part}") for end in ends)
            if embedding and head:
                if not _are_equal(embedding, head):
                    return True
            elif head or (embedding and part == "weight"):
                return True
        return False


def _are_equal(one: Lazy, other: Lazy) -> bool:
    return one.shape == other.shape and all(
        np.array_equal(one.read(*span), other.read(*span)) for span in _spans(one)
    )


def _spans(matrix: Lazy) -> Iterator[tuple[int, int]]:
    stride = max(1, CHUNK_WEIGHTS // max(1, matrix.shape[-1]))
    return ((start, min(start + stride, matrix.height)) for start in range(0, matrix.height, stride))


def _misfit(tensor: Lazy, part: Lazy) -> SourceError:
    return SourceError(
        f"The adapter's {part.derivation:.200} has the shape {part.shape}, "
        f"which does not fit the base's {tensor.shape}.",
        "It was trained on another model: name that with --base. If it added tokens, "
        "save it with save_embedding_layers=True.",
    )


def _with_rows(tensor: Lazy, ids: Sequence[int], rows: Lazy) -> Lazy:
    """Despite their name in peft, trained rows replace the base's. Some may be new."""
    height = max(tensor.height, 1 + max(ids, default=0))
    if rows.shape != (len(ids), tensor.shape[-1]) or not set(ids).issuperset(range(tensor.height, height)):
        raise _misfit(tensor, rows)

    def read(start: int, stop: int) -> Array:
        values = np.empty((stop - start, tensor.shape[-1]), np.float32)
        last = min(stop, tensor.height)
        if last > start:
            values[: last - start] = tensor.read(start, last)
        for number, token in enumerate(ids):
            if start <= token < stop:
                values[token - start] = rows.read(number, number + 1)
        return values

    return Lazy((height, tensor.shape[-1]), f"{tensor.derivation}, with trained rows", read)


def _with_lora(
    tensor: Lazy, first: Lazy, second: Lazy, scaling: float, magnitudes: Lazy | None, transposed: bool
) -> Lazy:
    """W + scaling·B·A. DoRA then sets the length of each output's weights."""
    outputs, inputs = (
        (tensor.shape[::-1] if transposed else tensor.shape)[-2:] if len(tensor.shape) == 2 else (0, 0)
    )
    rank = first.shape[0]
    for part, shape in ((first, (rank, inputs)), (second, (outputs, rank)), (magnitudes, (outputs,))):
        if part and part.shape != shape:
            raise _misfit(tensor, part)

    def summed(start: int, stop: int) -> Array:
        if transposed:
            left = first.whole()[:, start:stop].T
            right = second.whole().T
        else:
            left = second.read(start, stop)
            right = first.whole()
        values: Array = (left.astype(np.float32) * np.float32(scaling)) @ right.astype(np.float32)
        values += tensor.read(start, stop).astype(np.float32, copy=False)
        return values

    @cache
    def column_lengths() -> Array:
        lengths: Array = np.sqrt(sum(np.square(summed(*span)).sum(axis=0) for span in _spans(tensor)))
        return lengths

    def read(start: int, stop: int) -> Array:
        values = summed(start, stop)
        if magnitudes and transposed:
            values *= magnitudes.whole().astype(np.float32) / column_lengths()
        elif magnitudes:
            values *= (magnitudes.whole()[start:stop].astype(np.float32) / np.linalg.norm(values, axis=1))[
                :, None
            ]
        return values

    return Lazy(
        tensor.shape, f"{tensor.derivation}, with {'DoRA' if magnitudes else 'LoRA'} at {scaling:.9g}", read
    )

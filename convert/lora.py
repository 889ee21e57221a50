"""llama.cpp's LoRA file: for each matrix that an adapter changes, two factors of that change.

The factors come from the difference of the two mapped models, so whatever an architecture does to its tensors
(reordering, splitting, scaling) needs no second description here.
"""

import math
from collections.abc import Iterator, Mapping
from itertools import groupby
from pathlib import Path

import numpy as np

from ..core.errors import SourceError
from ..core.events import step
from ..core.files import writing
from ..core.overlay import AdaptedFiles
from ..formats.header import Header, Metadata, TensorInfo, aligned, encode_header, f32, lay_out, string
from ..formats.mapped import MappedModel, MappedTensor
from ..runtime.ggml import Floats, widen
from .checkpoint.adapter import Adapter
from .checkpoint.merged import TOKEN_ROWS

EMBEDDINGS = "token_embd.weight"
SPARE_RANK = 8
# llama.cpp's converter may join Q, K and V, whose ranks then add up.
MOST_JOINED = 3
# Of the weights' own size. The merge rounds to F32, which alone leaves less.
ROUNDING = 2e-7
MERGE_IT = "Leave out --adapter-only, and the adapter is merged into its base."


def changed_tensors(tuned: MappedModel) -> list[tuple[MappedTensor, MappedTensor]]:
    """Each with the base's. Refuses what a LoRA file cannot change."""
    assert tuned.base
    old = {tensor.name: tensor for tensor in tuned.base().tensors}
    pairs = []
    for tensor in tuned.tensors:
        original = old.get(tensor.name)
        if not original or original.shape != tensor.shape:
            raise _refusal(f"it adds tokens, or parts the output head from the embedding ({tensor.name})")
        # llama.cpp's converter does not say what it has made a tensor from.
        if _are_equal(tensor, original) if tuned.scripted else original.derivation == tensor.derivation:
            continue
        if not _takes_lora(tensor) or tensor.name == EMBEDDINGS == tuned.head:
            raise _refusal(f"it changes {tensor.name}")
        pairs.append((tensor, original))
    return pairs


def _takes_lora(tensor: MappedTensor) -> bool:
    return len(tensor.shape) == 2 or tensor.name.endswith("_exps.weight")


def _are_equal(one: MappedTensor, other: MappedTensor) -> bool:
    return all(np.array_equal(one.read(*span), other.read(*span)) for span in one.chunks())


def largest_rank(files: AdaptedFiles) -> int:
    adapter = Adapter(files)
    settings = adapter.settings
    if settings.get("use_dora"):
        raise _refusal("it uses DoRA")
    rows = [tensor.shape[0] for name, tensor in adapter.tensors.items() if name.endswith(TOKEN_ROWS)]
    return int(max([settings.get("r", 8), *(settings.get("rank_pattern") or {}).values(), *rows]))


def lora_header(model: MappedModel, keys: Metadata, shapes: Mapping[str, tuple[int, ...]]) -> Header:
    metadata = {
        **keys,
        "general.architecture": string(model.architecture),
        "general.type": string("adapter"),
        "adapter.type": string("lora"),
        "adapter.lora.alpha": f32(0.0),  # With zero llama.cpp does not scale, and the factors hold the scale.
    }
    return Header(metadata, lay_out(TensorInfo(name, shape, "F32") for name, shape in shapes.items()))


def planned_shapes(tuned: MappedModel, files: AdaptedFiles) -> dict[str, tuple[int, ...]]:
    """About as large as the file's tensors will be."""
    rank = largest_rank(files)
    shapes: dict[str, tuple[int, ...]] = {}
    # The converter's tensors cannot be read yet.
    changed = filter(_takes_lora, tuned.tensors) if tuned.scripted else (t for t, _ in changed_tensors(tuned))
    for tensor in changed:
        *experts, height, width = tensor.shape
        shapes |= {
            f"{tensor.name}.lora_a": (*experts, rank, width),
            f"{tensor.name}.lora_b": (*experts, height, rank),
        }
    return shapes


def lora_factors(tuned: MappedModel, files: AdaptedFiles) -> dict[str, Floats]:
    rank = largest_rank(files) * (MOST_JOINED if tuned.scripted else 1)
    factors: dict[str, Floats] = {}
    pairs = changed_tensors(tuned)
    with step("Writing the adapter", len(pairs)) as advance:
        for tensor, original in pairs:
            left, right = _factors_of_each_matrix(tensor, original, rank)
            if right.size:
                # llama.cpp looks an embedding's rows up in the first factor.
                a, b = (left, right.T) if tensor.name == EMBEDDINGS else (right, left)
                factors |= {f"{tensor.name}.lora_a": a, f"{tensor.name}.lora_b": b}
            advance(1)
    if not factors:
        raise SourceError("The adapter changes nothing.", "Check that it was saved after training.")
    return factors


def write_lora(path: Path, model: MappedModel, keys: Metadata, factors: Mapping[str, Floats]) -> None:
    header = lora_header(model, keys, {name: values.shape for name, values in factors.items()})
    with writing(path), path.open("wb") as file:
        file.write(encode_header(header))
        for values in factors.values():
            file.write(values.tobytes().ljust(aligned(values.nbytes), b"\0"))


def _factors_of_each_matrix(tuned: MappedTensor, base: MappedTensor, rank: int) -> tuple[Floats, Floats]:
    """Those of experts are stacked, and filled up with zeros to one rank."""
    by_matrix = groupby(tuned.chunks(), key=lambda span: span[0] // tuned.rows_per_matrix)
    pairs = [_factorized(tuned, base, list(spans), rank) for _, spans in by_matrix]
    if len(tuned.shape) == 2:
        return pairs[0]
    largest = max(len(right) for _, right in pairs)
    lefts = [np.pad(left, [(0, 0), (0, largest - len(right))]) for left, right in pairs]
    rights = [np.pad(right, [(0, largest - len(right)), (0, 0)]) for _, right in pairs]
    return np.stack(lefts), np.stack(rights)


def _factorized(
    tuned: MappedTensor, base: MappedTensor, spans: list[tuple[int, int]], rank: int
) -> tuple[Floats, Floats]:
    """Random mixtures of the change's rows span them all, and a second pass gives each row in those terms."""

    def changes() -> Iterator[tuple[Floats, Floats]]:
        for span in spans:
            weights = widen(base.read(*span))
            yield widen(tuned.read(*span)) - weights, weights

    random = np.random.default_rng(0)
    mixtures = np.zeros((rank + SPARE_RANK, tuned.shape[-1]))
    for change, _ in changes():
        mixtures += random.standard_normal((len(mixtures), len(change))) @ change
    basis = np.linalg.qr(mixtures.T)[0]
    parts = []
    missed = 0.0
    energy = 0.0
    for change, weights in changes():
        parts.append(change @ basis)
        missed += float(np.square(change - parts[-1] @ basis.T).sum())
        energy += float(np.square(weights).sum() + np.square(change).sum())
    noise = ROUNDING * math.sqrt(energy)
    # The mixtures carry that rounding too, and pass it on enlarged.
    if math.sqrt(missed) > len(mixtures) * noise:
        raise _refusal(f"it trains all of {tuned.name}")
    left, sizes, right = np.linalg.svd(np.concatenate(parts), full_matrices=False)
    kept = sizes > noise
    return (left[:, kept] * sizes[kept]).astype(np.float32), (right[kept] @ basis.T).astype(np.float32)


def _refusal(reason: str) -> SourceError:
    return SourceError(f"llama.cpp's LoRA files cannot hold this adapter: {reason}.", MERGE_IT)

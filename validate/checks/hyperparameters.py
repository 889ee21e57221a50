"""Does llama.cpp read from this header the model that was proved?

Another converter may leave out a key that has its default, or add keys that the runtime never reads. So both
sides are compared as the runtime would see them, and libllama is asked about each key that only the file has.
"""

import math
import re
from collections.abc import Iterator, Sequence
from itertools import dropwhile
from typing import Any

from ...formats.header import Header, Metadata
from ...formats.mapped import PREDICTION_LAYERS, MappedModel
from ...formats.report import Check
from ...runtime.keys import keys_read
from ..definition import CheckDefinition
from ..mapping.fused import fused_like
from ..mapping.sections import SECTIONS, sections_agree
from ..subject import HeadersByFile

NAME = "hyperparameters"
SHOWN = 4
MAX_LAYERS = 512
# Converters round floats that they compute in different ways.
FLOAT_TOLERANCE = 1e-5
LABELS = "classifier.output_labels"
# transformers' name for a label without one. llama.cpp's script leaves it out.
UNNAMED_LABEL = ("LABEL_0",)
WINDOW_PATTERN = "attention.sliding_window_pattern"
# What llama.cpp assumes in every architecture.
DEFAULTS = {"attention.causal": True, "pooling_type": 0, "expert_count": 0, "expert_used_count": 0}
# Keys that are read only for the sake of others, or not at all in a file with a vocabulary.
INDIRECT = ("vocab_size", "full_attention_interval", "rope.scale_linear", PREDICTION_LAYERS)
# Keys that llama.cpp takes from another one where they are absent.
INHERITED = {
    "attention.key_length_swa": "attention.key_length",
    "attention.value_length_swa": "attention.value_length",
    "rope.dimension_count_swa": "rope.dimension_count",
    "embedding_length_out": "embedding_length",
}
# Values with which a key does what its absence does.
NEUTRAL = {
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "rope.scaling.finetuned": (False, True),
}
# These describe the file, or other checks judge them.
NOT_SETTINGS = re.compile(r"general\.(?!tensor_extra)|(tokenizer|ggufpress|quantize|split|custom)\.")
MAX_STRAY_KEYS = 200


def hyperparameters(model: MappedModel | None, by_file: HeadersByFile) -> Iterator[Check]:
    if model:
        for names, headers in by_file.items():
            yield compare_layout(model, headers, names)


def compare_layout(model: MappedModel, headers: Sequence[Header], names: Sequence[str]) -> Check:
    """`headers` are those of one file, or of all its shards in order. No tensor data is needed."""
    found = headers[0].get("general.architecture")
    if found != model.architecture:
        keys, tensors = [], [f"general.architecture is {found!s:.60}, not {model.architecture}"]
    else:
        keys = [text for _, text in _wrong_keys(model, headers[0].metadata)]
        tensors = list(_wrong_tensors(model, headers))
    faults = [*keys, *tensors]
    more = f"; and {len(faults) - SHOWN} more" if len(faults) > SHOWN else ""
    return Check(
        name=NAME,
        status="failed" if faults else "passed",
        summary=f"The header differs from the source's mapping: {'; '.join(faults[:SHOWN])}{more}."
        if faults
        else f"The hyperparameters and the shapes of {len(model.tensors):,} tensors are the mapping's.",
        files=tuple(names),
        figures={"tensors": len(model.tensors), "wrong_keys": len(keys), "wrong_tensors": len(tensors)},
        effect="weights" if faults else None,
        repairable=bool(keys) and not tensors,
    )


def repaired_hyperparameters(model: MappedModel, header: Header) -> Metadata:
    """The header's keys, with the mapping's in place of the wrong ones."""
    prefix = f"{model.architecture}."
    repaired = dict(header.metadata)
    wrong = {key for key, _ in _wrong_keys(model, header.metadata)}
    # These override, or combine with, the keys that they stand in for.
    if any(key.startswith(f"{prefix}rope.scaling.") for key in wrong):
        wrong |= {key for key in (*repaired, *model.metadata) if key.startswith(f"{prefix}rope.scal")}
    if f"{prefix}block_count" in wrong:
        wrong.add(prefix + PREDICTION_LAYERS)
    for key in sorted(wrong):
        if key in model.metadata:
            repaired[key] = model.metadata[key]
        else:
            repaired.pop(key, None)
    return repaired


def _wrong_keys(model: MappedModel, metadata: Metadata) -> Iterator[tuple[str, str]]:
    prefix = f"{model.architecture}."
    wanted = _as_read(model, model.metadata)
    found = _as_read(model, metadata)
    for short, value in wanted.items():
        key = prefix + short
        theirs = found.get(short)
        if key in model.free_keys:
            continue
        if not _same(value, theirs) and not (short == SECTIONS and sections_agree(model, value, theirs)):
            yield key, f"{key} {_how(key in metadata, theirs)}, not {_shown(value)}"
        elif key in metadata and key in model.metadata:
            ours, given = model.metadata[key], metadata[key]
            if ours.kind != given.kind and not isinstance(given.data, tuple) and short != WINDOW_PATTERN:
                yield key, f"{key} has the type {given.kind.name}, and llama.cpp needs {ours.kind.name}"
    for key, ours in model.metadata.items():
        if not key.startswith(prefix) and metadata.get(key) != ours:
            yield key, f"{key} is not {_shown(ours.data)}"
    for key in _stray_keys(model, metadata, wanted, found):
        yield (
            key,
            f"{key} is {_shown(metadata[key].data)}, which llama.cpp reads and the source does not give",
        )


def _stray_keys(
    model: MappedModel, metadata: Metadata, wanted: dict[str, Any], found: dict[str, Any]
) -> list[str]:
    def is_stray(key: str) -> bool:
        if key in model.metadata or key in model.free_keys or NOT_SETTINGS.match(key):
            return False
        short = key.removeprefix(f"{model.architecture}.")
        if short == key:
            return True
        if short in wanted or short not in found:
            return False
        return found[short] not in (wanted.get(INHERITED.get(short, "")), *NEUTRAL.get(short, ()))

    strays = [key for key in metadata if is_stray(key)]
    if not strays or len(strays) > MAX_STRAY_KEYS:
        return strays
    return keys_read(model.metadata, {key: metadata[key] for key in strays})


def _as_read(model: MappedModel, metadata: Metadata) -> dict[str, Any]:
    """The values that llama.cpp ends up with, by their keys without the architecture's name."""
    implied, given = (_own_keys(model, keys) for keys in (model.implied, metadata))
    read = DEFAULTS | implied | given
    _drop_prediction_layers(read)
    layers = min(_count(read, "block_count"), MAX_LAYERS)
    period = _count(given, WINDOW_PATTERN)
    if period:
        full_at = period - 1 if implied.get(WINDOW_PATTERN, (True,))[0] else 0
        read[WINDOW_PATTERN] = tuple(n % period != full_at for n in range(layers))
    period = _count(given, "full_attention_interval")
    if period and "attention.recurrent_layers" not in given:
        read["attention.recurrent_layers"] = tuple((n + 1) % period != 0 for n in range(layers))
    read = {key: _collapsed(value, layers) for key, value in read.items()}
    read[LABELS] = given.get(LABELS, UNNAMED_LABEL)
    head_size = _count(read, "embedding_length") // max(1, _count(read, "attention.head_count"))
    read.setdefault("attention.head_count_kv", read.get("attention.head_count"))
    read.setdefault("attention.key_length", head_size)
    read.setdefault("attention.value_length", head_size)
    if model.setting("rope.freq_base") is not None:
        _add_rope(read, picks_factors=any(t.name.startswith("rope_factors") for t in model.tensors))
    unread = INDIRECT if model.kind == "reranker" else (*INDIRECT, LABELS)
    return {key: value for key, value in read.items() if key not in unread}


def _drop_prediction_layers(read: dict[str, Any]) -> None:
    """Layers that predict further tokens come last, and take no part in the model's own output."""
    extra = _count(read, PREDICTION_LAYERS)
    if extra:
        total = _count(read, "block_count")
        read |= {key: v[:-extra] for key, v in read.items() if isinstance(v, tuple) and len(v) == total}
        read["block_count"] = total - extra


def _add_rope(read: dict[str, Any], picks_factors: bool) -> None:
    kind = read.get("rope.scaling.type")
    factor = read.get("rope.scaling.factor", read.get("rope.scale_linear"))
    original = read.pop("rope.scaling.original_context_length", read.get("context_length"))
    read["rope.scaling.type"] = "linear" if kind in (None, "none", "longrope") else kind
    read["rope.scaling.factor"] = factor if factor and kind != "none" else 1.0
    if kind == "yarn" or picks_factors:
        read["rope.scaling.original_context_length"] = original
    read.setdefault("rope.scaling.attn_factor", 1.0)
    read.setdefault("rope.freq_base", 10000.0)
    read.setdefault("rope.dimension_count", read["attention.key_length"])


def _wrong_tensors(model: MappedModel, headers: Sequence[Header]) -> Iterator[str]:
    found = {tensor.name: tensor.shape for header in headers for tensor in header.tensors}
    for tensor in fused_like(model, found).tensors:
        shape = found.pop(tensor.name, None)
        if shape is None:
            yield f"the tensor {tensor.name} is missing"
        elif _as_ggml(shape) != _as_ggml(tensor.shape):
            yield f"the tensor {tensor.name} has the shape {shape}, not {tensor.shape}"
    first = model.without_prediction_layers().setting("block_count")
    extra = min(_count(_own_keys(model, headers[0].metadata), PREDICTION_LAYERS), MAX_LAYERS)
    predicting = {f"blk.{first + n}." for n in range(extra)}
    for name in found:
        block = re.match(r"blk\.\d+\.", name)
        if name not in model.spare_tensors and not (block and block[0] in predicting):
            yield f"the tensor {name:.80} does not belong"


def _own_keys(model: MappedModel, metadata: Metadata) -> dict[str, Any]:
    prefix = f"{model.architecture}."
    return {key.removeprefix(prefix): value.data for key, value in metadata.items() if key.startswith(prefix)}


def _count(values: dict[str, Any], key: str) -> int:
    value = values.get(key)
    return max(0, value) if type(value) is int else 0


def _collapsed(value: Any, layers: int) -> Any:
    """One value for all layers may also be written as a list."""
    if isinstance(value, tuple) and len(value) == layers and len(set(value)) == 1:
        return value[0]
    return value


def _same(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, float) and isinstance(theirs, float):
        return math.isclose(ours, theirs, rel_tol=FLOAT_TOLERANCE)
    return bool(ours == theirs)


def _how(written: bool, value: Any) -> str:
    if value is None:
        return "is absent"
    return f"{'is' if written else 'is taken as'} {_shown(value)}"


def _shown(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else f"{value!s:.80}"


def _as_ggml(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(dropwhile(lambda size: size == 1, shape))


CHECK = CheckDefinition(
    name=NAME,
    stage="header",
    order=2,
    revision=3,
    run=lambda subject, _: hyperparameters(subject.source.model, subject.built.headers),
    always_listed=True,
)

"""The faults that are planted: in keys, tensors, templates and Modelfiles."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from random import Random

import numpy as np

from ggufpress.convert.checkpoint.lazy import Array
from ggufpress.formats.header import Metadata, Value, f32, flag, i32, string, u32
from ggufpress.formats.mapped import MappedModel, MappedTensor
from ggufpress.runtime.ggml import widen
from ggufpress.runtime.keys import keys_read
from support.parts import llama_cpp_tree
from support.synthetic import in_memory, values_of

# The key's new value; None drops it.
KeyFault = tuple[str, Value | None]
TensorFault = Callable[[MappedModel, MappedTensor, Random], list[MappedTensor]]

ADDED_VALUES = (u32(2), u32(16), f32(0.5), f32(300.0), flag(True), flag(False))
OTHER_WORDS = {
    "rope.scaling.type": ("linear", "yarn"),
    "classifier.activation": ("relu", "tanh"),
    "hidden_activation": ("silu", "gelu"),
    "tokenizer.ggml.pre": ("llama3", "qwen2", "default"),
}
CONDITION = re.compile(r"(\{%[-+]?\s*(?:el)?if\b)(.*?)([-+]?%\})", re.DOTALL)


def key_faults(model: MappedModel, metadata: Metadata) -> Iterator[KeyFault]:
    """Each key changed and dropped, and each other key that libllama reads for this model added."""
    yield from changed_keys(metadata, f"{model.architecture}.", "tokenizer.ggml.")
    yield "tokenizer.ggml.suppress_tokens", i32([2])
    absent = [key for key in _runtime_keys(model.architecture) if key not in metadata]
    settings = dict.fromkeys((key for key in absent if key.startswith(model.architecture)), u32(0))
    for key in keys_read(model.metadata, settings):
        yield from ((key, value) for value in _words(key) or ADDED_VALUES)
    for key in absent:
        if key.startswith("tokenizer.ggml."):
            yield key, u32(70) if key.endswith("_id") else flag(True)


def changed_keys(metadata: Metadata, *prefixes: str) -> Iterator[KeyFault]:
    for key, value in metadata.items():
        if key.startswith(prefixes) and len(value.encoded) < 1000:
            yield key, None
            yield from ((key, other) for other in _other_values(key, value))


def _runtime_keys(architecture: str) -> list[str]:
    source = (llama_cpp_tree() / "src" / "llama-arch.cpp").read_text()
    return [name.replace("%s", architecture) for name in re.findall(r'\{ LLM_KV_\w+, +"([^"]+)"', source)]


def _other_values(key: str, value: Value) -> list[Value]:
    def others(item: object) -> list[object]:
        if isinstance(item, bool):
            return [not item]
        if isinstance(item, int):
            return [item + 1, item // 2, item * 2]
        return [item / 4, item * 1.5, item * 100] if isinstance(item, float) else []

    if isinstance(value.data, tuple):
        return [replace(value, data=(first, *value.data[1:])) for first in others(value.data[0])]
    return [replace(value, data=other) for other in others(value.data)] or _words(key)


def _words(key: str) -> list[Value]:
    return [string(word) for end, words in OTHER_WORDS.items() if key.endswith(end) for word in words]


def _swapped(model: MappedModel, tensor: MappedTensor, random: Random) -> list[MappedTensor]:
    if not (alike := [each for each in model.tensors if each.shape == tensor.shape and each is not tensor]):
        return []
    other = random.choice(alike)
    return [replace(other, name=tensor.name), replace(tensor, name=other.name)]


def _changing(change: Callable[[Array, Random], Array]) -> TensorFault:
    """`change` gets the rows of a matrix, or the elements of a vector."""

    def fault(_: MappedModel, tensor: MappedTensor, random: Random) -> list[MappedTensor]:
        values = widen(values_of(tensor)).astype(np.float64)
        rows = values.reshape(-1, values.shape[-1]) if values.ndim > 1 else values
        return [in_memory(tensor.name, change(rows.copy(), random).astype(np.float32).reshape(tensor.shape))]

    return fault


def _foreign_rows(rows: Array, random: Random) -> Array:
    count = min(len(rows), random.choice((2, 2, 8, 32)))
    chosen = random.sample(range(len(rows)), count)
    rows[chosen] = rows[np.roll(chosen, 1)]
    return rows


TENSOR_FAULTS: Mapping[str, TensorFault] = {
    "swapped": _swapped,
    "scaled": _changing(lambda rows, random: rows * random.choice((-1, 0.5, 0.8, 1.25, 2))),
    "shifted in value": _changing(lambda rows, random: rows + random.choice((0.1, -0.3, 1)) * rows.std()),
    "shifted in place": _changing(lambda rows, random: np.roll(rows, 1, random.randrange(rows.ndim))),
    "given foreign rows": _changing(_foreign_rows),
}


def without_each_branch(template: str) -> Iterator[tuple[int, str]]:
    """The line of each `if` and `elif`, and the template in which that branch is never taken."""
    for match in CONDITION.finditer(template):
        changed = f"{template[: match.end(1)]} false {template[match.start(3) :]}"
        yield template.count("\n", 0, match.start()) + 1, changed


def modelfile_faults(modelfile: str) -> Iterator[tuple[str, str]]:
    """Each line dropped or given a space at its end, and each piece of markup or number changed."""
    lines = modelfile.split("\n")
    for number, line in enumerate(lines):
        yield f"without line {number + 1}", "\n".join(lines[:number] + lines[number + 1 :])
        yield (
            f"a space after line {number + 1}",
            "\n".join([*lines[:number], f"{line} ", *lines[number + 1 :]]),
        )
    for match in re.finditer(r"<\|\w+\|>|###|system|user|assistant|\d+", modelfile):
        yield f"{match[0]} twice at {match.start()}", modelfile[: match.end()] + modelfile[match.start() :]

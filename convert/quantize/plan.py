"""The type of every tensor in every mix. The rules are llama.cpp's, so llama.cpp is asked."""

import re
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache

from ...core.errors import UsageError, did_you_mean
from ...core.events import warn
from ...core.files import scratch_folder
from ...formats.header import TensorInfo, lay_out
from ...formats.imatrix import ImportanceMatrix
from ...formats.mapped import MappedModel, MappedTensor
from ...formats.tensor_types import block_weights
from ...runtime import mixes as rules
from ...runtime.ggml import aborts_without_importance
from ...runtime.library import runtime_child
from .coverage import EXEMPT_TENSORS, sharing_input, some_names, usable_importance

TENSOR_TYPES = (
    "F32", "F16", "BF16", "Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0", "Q2_0", "Q1_0",
    "Q6_K", "Q5_K", "Q4_K", "Q3_K", "Q2_K", "IQ4_NL", "IQ4_XS", "IQ3_S", "IQ3_XXS",
    "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_M", "IQ1_S", "TQ2_0", "TQ1_0", "MXFP4",
)  # fmt: skip
# llama-quantize refuses these without importance values, as the result would be useless.
LOW_BIT_TYPES = ("IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_M", "IQ1_S")
# It has their block size, and does well without importance values.
UNCOVERED_TYPE = "Q4_K"


@dataclass(frozen=True)
class Mix:
    """`base` is one of llama.cpp's mixes. `types` maps patterns to tensor types; the first match wins.

    A mix with a `size`, in bytes or as another mix's, gets its base and its `fitted` types from a search.
    `copied` are the tensors of another file, whose types replace the base's.
    """

    name: str
    base: str
    types: Mapping[str, str] = field(default_factory=dict)
    size: int | str | None = None
    fitted: Mapping[str, str] = field(default_factory=dict)
    copied: tuple[TensorInfo, ...] = ()

    @property
    def named_types(self) -> set[str]:
        return {*self.types.values(), *(tensor.type for tensor in self.copied)}


def plan_types(
    model: MappedModel, mixes: Sequence[Mix], imatrix: ImportanceMatrix | bool = False
) -> dict[str, tuple[TensorInfo, ...]]:
    """Each mix's tensors, laid out for one file. `imatrix=True` plans for a matrix yet to be computed."""
    covered: Container[str]
    if isinstance(imatrix, ImportanceMatrix):
        covered = usable_importance(model, imatrix)
    else:
        covered = {tensor.name for tensor in model.tensors if imatrix}.difference(EXEMPT_TENSORS)
    fixed = {tensor.name for tensor in model.tensors if tensor.fixed_type}
    widths = {tensor.name: tensor.shape[-1] for tensor in model.tensors}
    plans = {}
    with runtime_child() as child, scratch_folder() as scratch:
        shapes_file = scratch / "shapes.gguf"
        rules.write_shapes(
            shapes_file, model.metadata, {tensor.name: tensor.shape for tensor in model.tensors}
        )
        fitted = cache(lambda tensor_type: child.call(rules.fitted_types, shapes_file, tensor_type))
        for mix in mixes:
            types = child.call(rules.mix_types, shapes_file, mix.base, bool(imatrix))
            types = {name: tensor_type for name, tensor_type in types.items() if name not in fixed}
            types |= _copied(mix, model, types) if mix.copied else {}
            types |= _overrides(mix, {name: widths[name] for name in types}, fitted)
            types |= mix.fitted
            types |= _raised(mix, types, covered, bool(imatrix))
            plans[mix.name] = lay_out(
                TensorInfo(tensor.name, tensor.shape, types.get(tensor.name) or _kept_type(tensor, mix))
                for tensor in model.tensors
            )
    return plans


def _kept_type(tensor: MappedTensor, mix: Mix) -> str:
    decoded = tensor.read_packed and mix.base == "F32"
    return tensor.fixed_type if tensor.fixed_type and not decoded else tensor.exact_type


def _copied(mix: Mix, model: MappedModel, quantized: Container[str]) -> dict[str, str]:
    """Converters differ in whether they fuse experts, repeat a tied head, or keep prediction layers."""
    theirs = {tensor.name: tensor for tensor in mix.copied}
    required = {tensor.name for tensor in model.without_prediction_layers().tensors}
    types = {}
    for tensor in (tensor for tensor in model.tensors if tensor.name in quantized):
        stand_ins = {"output.weight": ["token_embd.weight"]}.get(tensor.name, sharing_input(tensor.name))
        found = next((theirs[name] for name in (tensor.name, *stand_ins) if name in theirs), None)
        if found and found.shape[-1] == tensor.shape[-1]:
            types[tensor.name] = found.type
        elif tensor.name in required:
            raise UsageError(
                f"The file that {mix.name} copies is of another model: it has no such {tensor.name}.",
                "Name a quant of this model, or of one with the same sizes.",
            )
    unknown = sorted(set(types.values()) - set(TENSOR_TYPES))
    if unknown:
        raise UsageError(f"{mix.name} copies the type {unknown[0]}, which ggufpress cannot write.")
    return types


def _overrides(
    mix: Mix, widths: Mapping[str, int], fitted: Callable[[str], Mapping[str, str]]
) -> dict[str, str]:
    # Not passed to the mix's own dry run: there, overriding one layer shifts the types of later layers.
    chosen: dict[str, str] = {}
    for pattern, tensor_type in mix.types.items():
        if tensor_type not in TENSOR_TYPES:
            raise UsageError(
                f"The mix {mix.name} asks for {tensor_type}, which is not a tensor type.",
                f"{did_you_mean(tensor_type, TENSOR_TYPES)}The types are {', '.join(TENSOR_TYPES)}.",
            )
        matches = [name for name in widths if re.search(pattern, name)]
        if all(name in chosen for name in matches):
            which = (
                "only tensors that earlier patterns took" if matches else "no tensor that can be quantized"
            )
            kinds = dict.fromkeys(re.sub(r"\.\d+\.", ".N.", name) for name in widths)
            raise UsageError(
                f"The pattern '{pattern}' of the mix {mix.name} matches {which}.",
                f"Fix or remove it. This model has {', '.join(kinds)}.",
            )
        taken = {name: tensor_type for name in matches if name not in chosen}
        # llama.cpp is asked only if need be, since it gives up on a type that any other tensor cannot take.
        if any(widths[name] % block_weights(tensor_type) for name in taken):
            taken = {name: fitted(tensor_type)[name] for name in taken}
        narrow = [f"{name} ({given})" for name, given in taken.items() if given != tensor_type]
        if narrow:
            warn(
                f"{mix.name} asks for {tensor_type}, which needs a width that {block_weights(tensor_type)} "
                "divides. "
                f"These tensors have another width, and get the type in brackets: {some_names(narrow)}."
            )
        chosen |= taken
    return chosen


def _raised(
    mix: Mix, types: Mapping[str, str], covered: Container[str], with_imatrix: bool
) -> dict[str, str]:
    lacking = [name for name in types if name not in covered and _needs_importance(mix, name, types[name])]
    if lacking and not with_imatrix:
        raise UsageError(
            f"{mix.name} needs an importance matrix, since it stores {lacking[0]} as {types[lacking[0]]}.",
            "Give one with --imatrix FILE, or compute one with --calibration TEXT or --sample-calibration.",
        )
    if lacking:
        warn(f"{mix.name}: raised to {UNCOVERED_TYPE} for lack of importance values: {some_names(lacking)}.")
    return dict.fromkeys(lacking, UNCOVERED_TYPE)


def _needs_importance(mix: Mix, name: str, tensor_type: str) -> bool:
    if name in EXEMPT_TENSORS:
        return aborts_without_importance(tensor_type)
    return tensor_type in LOW_BIT_TYPES or (tensor_type, mix.base) == ("Q2_K", "Q2_K_S")

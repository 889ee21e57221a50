"""A file's tensors have the types that its name and its general.file_type promise.

People choose a download by its name. llama.cpp's dry run says which types that quant gives this model, and
the file's layers must hold its main type and most of its size. That leaves room for publishers who move some
tensors up or down.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from ...core.child import Child, ChildFailed
from ...core.documents import read_json
from ...core.errors import SourceError
from ...core.files import scratch_folder
from ...formats.file_names import quant_tag
from ...formats.header import Header, TensorInfo
from ...formats.output import has_imatrix, labelled_quant
from ...formats.quants import FILE_TYPES
from ...formats.report import Check, not_run
from ...formats.tensor_types import byte_count
from ...recipes.quant_tables import MixTable
from ...runtime import mixes
from ...runtime.library import runtime_child
from ..definition import CheckDefinition
from ..subject import HeadersByFile, Source

NAME = "file_type"
# Publishers move some tensors up or down. The layers must keep this share of the promised size.
LEAST_SIZE = 0.9
# llama.cpp has fallen back to either of these for rows that are not whole blocks.
FALLBACKS = {"Q4_0", "IQ4_NL"}


def file_type(source: Source, by_file: HeadersByFile) -> Iterator[Check]:
    with_tensors = {names: found for names, found in by_file.items() if any(h.tensors for h in found)}
    if with_tensors:
        with runtime_child() as child, scratch_folder() as folder:
            for names, headers in with_tensors.items():
                yield _judge(
                    child,
                    folder / "shapes.gguf",
                    names,
                    headers,
                    source.recipe.mixes,
                    _packed_in_source(source),
                )


def _judge(
    child: Child,
    shapes_file: Path,
    names: tuple[str, ...],
    headers: Sequence[Header],
    own: Mapping[str, MixTable],
    copied: Callable[[str], bool],
) -> Check:
    first = headers[0]
    tensors = [tensor for header in headers for tensor in header.tensors]
    label = labelled_quant(first) or ""
    tag = quant_tag(names[0], own) or ""
    claims = {"labelled": label, "named": own[tag].base if tag in own else tag}
    claims = {how: quant for how, quant in claims.items() if quant in FILE_TYPES}
    if not claims:
        return not_run(NAME, "Neither its name nor its header names one of llama.cpp's quants.", names)
    settings = {
        key: value for key, value in first.metadata.items() if not key.startswith(("tokenizer.", "split."))
    }
    mixes.write_shapes(shapes_file, settings, {tensor.name: tensor.shape for tensor in tensors})
    overridden = own[tag].types if tag in own else ()
    layers = [tensor for tensor in tensors if _follows_the_mix(tensor, overridden, copied)]
    for quant, how in {quant: how for how, quant in claims.items()}.items():
        try:
            planned = child.call(mixes.mix_types, shapes_file, quant, has_imatrix(first))
        except (SourceError, ChildFailed):
            return not_run(NAME, f"llama.cpp does not say which types {quant} gives this model.", names)
        fault = _broken_promise(quant, [t for t in layers if t.name in planned], planned)
        if fault:
            summary = f"It is {how} {quant}, but {fault}."
            return Check(name=NAME, status="failed", summary=summary, files=names, effect="weights")
    return Check(
        name=NAME, status="passed", summary=f"Its layers have the types of {tag or label}.", files=names
    )


def _packed_in_source(source: Source) -> Callable[[str], bool]:
    """Whether the source holds a tensor in MXFP4, which is copied into every quant."""
    if source.model:
        return {t.name for t in source.model.tensors if "MXFP4" in (t.fixed_type, t.grid_type)}.__contains__
    packing = str(read_json(source.files, "config.json").get("quantization_config")).lower()
    return lambda name: "fp4" in packing and "_exps" in name


def _follows_the_mix(tensor: TensorInfo, overridden: Iterable[str], copied: Callable[[str], bool]) -> bool:
    is_copied = tensor.type == "MXFP4" and copied(tensor.name)
    return "blk." in tensor.name and not is_copied and not any(re.search(p, tensor.name) for p in overridden)


def _broken_promise(quant: str, tensors: Sequence[TensorInfo], planned: Mapping[str, str]) -> str | None:
    if not tensors:
        return None
    main, held = (_main_type(tensors, types) for types in (planned, {t.name: t.type for t in tensors}))
    as_good = FALLBACKS if main in FALLBACKS and quant not in FALLBACKS else {main}
    if as_good.isdisjoint(tensor.type for tensor in tensors):
        return f"its layers are mostly {held}, and none is {main}"
    promised = sum(
        min(byte_count(kind, math.prod(t.shape)) for kind in (main, planned[t.name])) for t in tensors
    )
    share = sum(tensor.size for tensor in tensors) / promised
    if share < LEAST_SIZE:
        return f"its layers are mostly {held}, and have {share:.0%} of that quant's size"
    return None


def _main_type(tensors: Sequence[TensorInfo], types: Mapping[str, str]) -> str:
    weights: Counter[str] = Counter()
    for tensor in tensors:
        weights[types[tensor.name]] += math.prod(tensor.shape)
    return weights.most_common(1)[0][0]


CHECK = CheckDefinition(
    name=NAME,
    stage="header",
    order=3,
    revision=2,
    in_each_runtime=False,
    run=lambda subject, _: file_type(subject.source, subject.built.headers),
)

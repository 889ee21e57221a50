"""The name and the header of each file, with the type of every tensor.

Before any weight is here, `expected_headers` gives the names and sizes that the disk is planned with. The
plan asks `quant_headers` again once the importance matrix and the fitted types are known.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ...convert.lora import lora_header, planned_shapes
from ...convert.quantize.plan import Mix, plan_types
from ...convert.quantize.shards import DEFAULT_SPLIT_SIZE, plan_files
from ...core import events
from ...core.overlay import AdaptedFiles
from ...formats.file_names import draft_name
from ...formats.header import Header, aligned, encode_header, string
from ...formats.imatrix import Activations, ImportanceMatrix, imatrix_metadata
from ...formats.quants import ROUNDING_KEY
from ...text.settings import read_settings
from ...text.templates import read_templates
from ..release.artifact import LORA, PROJECTOR, VOCABULARY, Artifact, imatrix_name
from ..release.contents import SAMPLED_DATASET
from ..release.provenance import commit_key, descriptive_keys
from ..request import Request
from .drafts import expected_draft
from .model import Model
from .projector import expected_projector, projector_name

STANDARD_MIXES = (
    "Q8_0", "Q6_K", "Q5_K_M", "Q5_K_S", "Q4_K_M", "Q4_K_S", "IQ4_XS",
    "Q3_K_M", "IQ3_M", "IQ3_XXS", "IQ2_M", "IQ2_XS", "IQ2_XXS",
)  # fmt: skip
# Room for the keys that name the importance matrix and the rounding.
LATER_KEYS_BYTES = 1024
# Room for what each further shard has of its own: a preamble, three keys and padding.
SHARD_BYTES = 160
# The keys that name it are as long as those of a real one.
LIKELY_MATRIX = ImportanceMatrix({"": Activations(np.empty(0, "f"), np.empty(0, "f"))}, SAMPLED_DATASET, 1)

# An artifact's file names, with the header of each.
Files = Mapping[str, Header]
Headers = Mapping[Artifact, Files]
# By a fitted quant's name, the type of each of its tensors.
FittedTypes = Mapping[str, Mapping[str, str]]


def file_size(header: Header) -> int:
    return len(encode_header(header)) + header.data_size


def file_sizes(headers: Headers) -> dict[str, int]:
    sizes = {}
    for files in headers.values():
        for name, header in files.items():
            sizes[name] = file_size(header)
    return sizes


def expected_headers(request: Request, model: Model, artifacts: Sequence[Artifact], scratch: Path) -> Headers:
    """A quant that will have an importance matrix is laid out as if that covered every tensor."""
    if not model.mapped:
        return {VOCABULARY: {f"{request.stem}-{VOCABULARY.label}.gguf": Header(model.metadata)}}
    headers: dict[Artifact, Files] = {}
    if PROJECTOR in artifacts:
        headers[PROJECTOR] = {projector_name(request): expected_projector(request, scratch)}
    for draft in (artifact for artifact in artifacts if artifact.role == "draft"):
        name = draft_name(request.stem, draft.label)
        headers[draft] = {name: expected_draft(request, model, draft.label, scratch)}
    if LORA in artifacts:
        headers[LORA] = {f"{request.stem}-{LORA.label}.gguf": _lora_header(request, model)}
    headers |= quant_headers(request, model, artifacts, None, {})
    return {artifact: headers[artifact] for artifact in artifacts}


def quant_headers(
    request: Request,
    model: Model,
    artifacts: Sequence[Artifact],
    matrix: ImportanceMatrix | None,
    fitted: FittedTypes,
) -> Headers:
    """Of those `artifacts` that are quants."""
    assert model.mapped
    headers = {}
    # llama.cpp's rules differ with and without a matrix, so the two groups get a dry run each.
    for uses_imatrix in (False, True):
        mixes = {}
        for artifact in artifacts:
            if artifact.mix and artifact.uses_imatrix == uses_imatrix:
                mixes[artifact] = _mix_of(request, model, artifact, fitted)
        if not mixes:
            continue
        metadata = dict(model.metadata)
        if uses_imatrix and matrix:
            tensors = plan_types(model.mapped, list(mixes.values()), matrix)
            metadata |= imatrix_metadata(matrix, imatrix_name(request))
        else:
            tensors = plan_types(model.mapped, list(mixes.values()), uses_imatrix)
            if uses_imatrix:
                metadata |= imatrix_metadata(LIKELY_MATRIX, imatrix_name(request))
        for artifact, mix in mixes.items():
            keys = dict(metadata)
            if artifact.rounding != "ggml":
                keys[ROUNDING_KEY] = string(artifact.rounding)
            headers[artifact] = plan_files(
                request.stem,
                mix,
                keys,
                tensors[mix.name],
                split_size=artifact.split_size,
                bare_first_shard=request.recipe.bare_first_shard,
            )
    return headers


def budget_and_base(request: Request, model: Model, artifact: Artifact) -> tuple[int, str]:
    """For a quant with a size: the bytes that its tensors may take, and the standard mix just below that."""
    assert model.mapped and artifact.mix and artifact.mix.size
    wanted = artifact.mix.size
    names = [wanted] if isinstance(wanted, str) else STANDARD_MIXES
    with events.listening(lambda _: None):
        tensors = plan_types(model.mapped, [Mix(name, name) for name in names], True)
    sizes = {name: sum(aligned(info.size) for info in infos) for name, infos in tensors.items()}
    if isinstance(wanted, str):
        return sizes[wanted], wanted

    header_bytes = len(encode_header(Header(model.metadata, tensors[names[0]]))) + LATER_KEYS_BYTES
    # No two shards would fit into one, and the first may be bare.
    most_shards = 2 * wanted // (artifact.split_size or DEFAULT_SPLIT_SIZE) + request.recipe.bare_first_shard
    budget = wanted - header_bytes - most_shards * SHARD_BYTES
    fitting = [name for name in names if sizes[name] <= budget]
    if fitting:
        return budget, max(fitting, key=sizes.__getitem__)
    return budget, min(names, key=sizes.__getitem__)


def _mix_of(request: Request, model: Model, artifact: Artifact, fitted: FittedTypes) -> Mix:
    """Until its types are fitted, a quant with a size is laid out as the standard mix that is nearest."""
    assert artifact.mix
    if not artifact.mix.size:
        return artifact.mix
    _, base = budget_and_base(request, model, artifact)
    return replace(artifact.mix, base=base, fitted=fitted.get(artifact.label, {}))


def _lora_header(request: Request, model: Model) -> Header:
    files = request.checkpoint.files
    assert isinstance(files, AdaptedFiles) and model.mapped
    templates_of_base, _ = read_templates(files.base, read_settings(files.base))
    if templates_of_base != model.text.tokenizer.templates:
        events.warn(
            "The fine-tune has a chat template of its own, which a LoRA file cannot carry. "
            "Give it to llama-server with --chat-template-file."
        )
    keys = {"general.name": string(request.name), **descriptive_keys(request), **commit_key(request)}
    return lora_header(model.mapped, keys, planned_shapes(model.mapped, files))

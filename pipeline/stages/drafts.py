"""Stage: write the drafts, which the gate later serves beside a quant."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ...convert.quantize.plan import Mix, plan_types
from ...convert.quantize.shards import plan_files
from ...convert.quantize.write import write_files
from ...convert.script.conversion import write_draft
from ...core import events
from ...core.errors import GgufpressError, UsageError
from ...core.files import scratch_folder
from ...formats.file_names import SMALL_MODEL, draft_name
from ...formats.gguf_set import GgufSet, copy_whole
from ...formats.header import Header
from ...formats.mapped import MappedModel
from ..converter import find_converter
from ..release.artifact import Artifact
from ..release.drafts import drafts_of
from ..request import Request
from .find_work import Work
from .model import Model, open_model

DRAFT_MIX = Mix("Q8_0", "Q8_0")


def expected_draft(request: Request, model: Model, kind: str, scratch: Path) -> Header:
    """Needs no weights."""
    assert model.mapped
    if model.mapped.kind != "causal":
        raise UsageError(f"{request.name} generates no text that a draft could speed up.", "Name no draft.")
    origin = drafts_of(request)[kind]
    if isinstance(origin, GgufSet):
        origin.require_whole()
        return origin.header
    if origin is None:
        return _prediction_header(model)
    if kind != SMALL_MODEL:
        return _by_converter(request, origin, scratch / "draft-header.gguf", header_only=True)
    with scratch_folder(scratch) as folder, open_model(origin, folder) as small:
        assert small.mapped
        return Header(small.metadata, plan_types(small.mapped, [DRAFT_MIX])[DRAFT_MIX.name])


def make_drafts(work: Work, model: Model, build: Callable[[Request], object]) -> dict[Artifact, Path]:
    """`build` takes a small model through a whole build of its own, with the gate if this one has it."""
    request, paths = work.request, {}
    for artifact in (artifact for artifact in work.artifacts if artifact.role == "draft"):
        origin = drafts_of(request)[artifact.label]
        path = paths[artifact] = work.scratch / draft_name(request.stem, artifact.label)
        if isinstance(origin, GgufSet):
            copy_whole(origin, path)
        elif origin is None:
            files, threads = {path: _prediction_header(model)}, request.options.thread_count
            write_files(
                prediction_model(model), files, threads=threads, kernels="ggml", title="Writing the draft"
            )
        elif artifact.label == SMALL_MODEL:
            _build_small_model(origin, path, build)
        else:
            _by_converter(request, origin, path, header_only=False)
    return paths


def _build_small_model(draft: Request, path: Path, build: Callable[[Request], object]) -> None:
    events.note(f"Building the draft, {draft.checkpoint.origin.id}.")
    with scratch_folder(path.parent) as folder:
        try:
            build(replace(draft, options=replace(draft.options, out=folder)))
        except GgufpressError as error:
            error.advice = (
                f"This is about the draft, {draft.checkpoint.origin.id}. Build that alone, or name another."
            )
            raise
        (folder / f"{draft.stem}-{DRAFT_MIX.name}.gguf").replace(path)


def prediction_model(model: Model) -> MappedModel:
    """The prediction layers, and the ends of the model that they use too."""
    assert model.whole and model.mapped
    of_layers = {
        tensor.name for tensor in model.mapped.tensors if tensor.name.startswith(("blk.", "per_layer"))
    }
    return replace(model.whole, tensors=tuple(t for t in model.whole.tensors if t.name not in of_layers))


def _prediction_header(model: Model) -> Header:
    assert model.whole
    names = {tensor.name for tensor in prediction_model(model).tensors}
    tensors = [info for info in plan_types(model.whole, [DRAFT_MIX])[DRAFT_MIX.name] if info.name in names]
    [header] = plan_files(
        "", DRAFT_MIX, {**model.metadata, **model.whole.metadata}, tensors, split_size=None
    ).values()
    return header


def _by_converter(request: Request, draft: Request, path: Path, *, header_only: bool) -> Header:
    if request.checkpoint.reference_file:
        raise UsageError("That draft takes its tokenizer from the model's checkpoint.", "Pass --checkpoint.")
    script = find_converter(request.recipe.llama_cpp, request.runtimes[0])
    return write_draft(
        script, draft.checkpoint.files, request.checkpoint.files, path, header_only=header_only
    )

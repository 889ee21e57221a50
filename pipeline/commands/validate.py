"""`validate`: the gate on a file that anyone made."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...convert.checkpoint.parts import sees
from ...convert.mapping.vision import has_audio_projector
from ...convert.script.conversion import script_model
from ...core import events
from ...core.documents import read_user_text
from ...core.errors import GgufpressError, SourceError, UsageError, system_errors_explained
from ...core.files import scratch_folder
from ...core.source import SourceFiles
from ...formats.mapped import MappedModel
from ...formats.ollama import MODELFILE
from ...formats.report import Report
from ...formats.source_card import read_source_card
from ...hub.files import HubFiles, open_repository
from ...recipes.catalogue import parse_model_id
from ...recipes.options import PathLike, parse_options
from ...runtime.architectures import require_architecture
from ...validate.gate import (
    make_report,
    run_checks,
    with_absent,
    with_reference,
    with_required,
    with_unreached,
    with_waivers,
)
from ..checkpoint import Checkpoint
from ..existing.files import local_output
from ..existing.variants import as_in_file
from ..request import Request, resolve
from ..source_text import gate_subject, open_source_text
from ..stages.model import open_model
from ..stages.prove import subject_of


@system_errors_explained()
def validate(file: PathLike, source: PathLike, **options: Any) -> Report:
    """Judge a GGUF file, or the split set that it belongs to. A failure is in the report, not raised."""
    parsed = parse_options(options, "validate")
    output = local_output(Path(file))
    request = resolve(source, parsed)
    header, path, checkpoint = output.headers[0], output.paths[0], request.checkpoint
    if header.get("general.architecture") == "clip":
        return _validate_projector(path, request)
    with request.in_runtime(), scratch_folder() as scratch, open_source_text(request) as text:
        subject = gate_subject(request, text, scratch).with_built(metadata=header.metadata, path=path)
        model, why_no_weights = None, "The file has no tensors."
        if any(each.tensors for each in output.headers):
            model, why_no_weights = _mapping(request, scratch)
            if model:
                checkpoint.fetch_weights(model)
                model = as_in_file(header, model, checkpoint.files)
            source_with_base = replace(subject.source, model=model, named_base=_base_on_card(checkpoint))
            subject = replace(subject, source=source_with_base).with_outputs([output])

        # A file of another architecture than the source's is a bad one, whoever knows that name.
        architecture = header.get("general.architecture")
        if isinstance(architecture, str) and (not model or model.architecture == architecture):
            require_architecture(architecture)
        modelfile = path.with_name(MODELFILE)
        if modelfile.is_file():
            subject = subject.with_built(modelfile=read_user_text(modelfile))

        checks = with_waivers(with_unreached(run_checks(subject), why_no_weights), request.recipe.waivers)
        checks = with_required(with_absent(checks, parsed.require), parsed.require)
        report = make_report(checkpoint.origin.id, output.names, checks, text.notes)
        return with_reference(report, subject.source)


def _mapping(request: Request, scratch: Path) -> tuple[MappedModel | None, str]:
    """Our own, or else that of llama.cpp's converter. The proof then judges the mapping too."""
    files = request.checkpoint.files
    with suppress(SourceError):
        script = request.converter.script
        if request.converter.native_refusal and script:
            return script_model(script, files, scratch, header_only=False), ""
    return request.checkpoint.try_mapping()


def _base_on_card(checkpoint: Checkpoint) -> SourceFiles | None:
    """A base model's file is often passed off for its fine-tune's. A local source's card is not followed."""
    if checkpoint.base or not isinstance(checkpoint.place, HubFiles):
        return None
    card = read_source_card(checkpoint.files)
    repo = parse_model_id(card.base_model[0])[0] if len(card.base_model) == 1 else None
    if not repo:
        return None
    try:
        return open_repository(repo)
    except GgufpressError as error:
        events.warn(f"The file is not compared with the base that the source's card names. {error.cause}")
        return None


def _validate_projector(path: Path, request: Request) -> Report:
    """Its weights are proved beside the header of the text model, as in a build."""
    checkpoint = request.checkpoint
    if not sees(checkpoint.files) and not has_audio_projector(checkpoint.files):
        raise UsageError(
            f"{path.name} is a projector, and {checkpoint.origin.id} has no vision tower, and no audio "
            "encoder that ggufpress can run.",
            "Name the model that it was made from with --source.",
        )
    with request.in_runtime(), scratch_folder() as scratch, open_model(request, scratch) as model:
        assert model.mapped
        checkpoint.fetch_weights(model.mapped)
        subject = subject_of(request, model, scratch).with_built(projector=path)
        # Nothing else is judged here, so a proof that did not run leaves nothing to pass.
        proof = "audio_outputs" if subject.built.takes_sound else "projector_outputs"
        required = (proof, *request.options.require)
        checks = with_required(with_absent(run_checks(subject, ["vision"]), required), required)
    note = "Only a build also loads the projector beside a quant, and compares answers about a picture."
    return make_report(checkpoint.origin.id, [path.name], checks, [note])

"""`validate`: the gate on a file that anyone made."""

from pathlib import Path
from typing import Any

from ...core.documents import read_user_text
from ...core.errors import system_errors_explained
from ...core.files import scratch_folder
from ...formats.ollama import MODELFILE
from ...formats.report import Report
from ...recipes.options import PathLike, parse_options
from ...runtime.architectures import require_architecture
from ...validate.gate import make_report, run_checks, with_absent, with_required, with_unreached, with_waivers
from ..existing.files import local_output
from ..existing.variants import as_in_file
from ..request import resolve
from ..source_text import gate_subject, open_source_text


@system_errors_explained()
def validate(file: PathLike, source: PathLike, **options: Any) -> Report:
    """Judge a GGUF file, or the split set that it belongs to. A failure is in the report, not raised."""
    parsed = parse_options(options, "validate")
    output = local_output(Path(file))
    request = resolve(source, parsed)
    header, path, checkpoint = output.headers[0], output.paths[0], request.checkpoint
    with request.in_runtime(), scratch_folder() as scratch, open_source_text(request) as text:
        subject = gate_subject(request, text, scratch).with_built(metadata=header.metadata, path=path)
        model, why_no_weights = None, "The file has no tensors."
        if any(each.tensors for each in output.headers):
            model, why_no_weights = checkpoint.try_mapping()
            if model:
                checkpoint.fetch_weights(model)
                model = as_in_file(header, model, checkpoint.files)
            subject = subject.with_model(model).with_outputs([output])

        # A file of another architecture than the source's is a bad one, whoever knows that name.
        architecture = header.get("general.architecture")
        if isinstance(architecture, str) and (not model or model.architecture == architecture):
            require_architecture(architecture)
        modelfile = path.with_name(MODELFILE)
        if modelfile.is_file():
            subject = subject.with_built(modelfile=read_user_text(modelfile))

        checks = with_waivers(with_unreached(run_checks(subject), why_no_weights), request.recipe.waivers)
        checks = with_required(with_absent(checks, parsed.require), parsed.require)
        return make_report(checkpoint.origin.id, output.names, checks, text.notes)

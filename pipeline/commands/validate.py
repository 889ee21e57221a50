"""`validate`: the gate on a file that anyone made."""

from dataclasses import replace
from pathlib import Path
from typing import Unpack

from ...core.documents import read_user_text
from ...core.errors import system_errors_explained
from ...core.files import scratch_folder
from ...formats.ollama import MODELFILE
from ...formats.report import Report
from ...runtime.architectures import require_architecture
from ...validate.gate import make_report, run_checks, with_absent, with_required, with_unreached, with_waivers
from ..existing.files import local_output
from ..existing.variants import as_in_file
from ..options import PathLike, ValidateOptions, parse_options
from ..source import resolve


@system_errors_explained()
def validate(file: PathLike, source: PathLike, **options: Unpack[ValidateOptions]) -> Report:
    """Judge a GGUF file, or the split set that it belongs to. A failure is in the report, not raised."""
    parsed = parse_options(options, ValidateOptions)
    output, resolved = local_output(Path(file)), resolve(source, parsed)
    with resolved.in_runtime(), scratch_folder() as scratch, resolved.open_subject(scratch) as subject:
        subject = replace(subject, metadata=output.headers[0].metadata, path=output.paths[0])
        reason = "The file has no tensors."
        if any(header.tensors for header in output.headers):
            model, reason = resolved.try_mapping()
            if model:
                resolved.fetch_weights(model)
                model = as_in_file(output.headers[0], model, resolved.files)
            subject = replace(subject, model=model).with_outputs([output])
        # A file of another architecture than the source's is a bad one, whoever knows that name.
        architecture = output.headers[0].get("general.architecture")
        if isinstance(architecture, str) and (
            not subject.model or subject.model.architecture == architecture
        ):
            require_architecture(architecture)
        if (modelfile := output.paths[0].with_name(MODELFILE)).is_file():
            subject = replace(subject, modelfile=read_user_text(modelfile))
        checks = with_waivers(with_unreached(run_checks(subject), reason), resolved.recipe.waivers)
        checks = with_required(with_absent(checks, parsed.require), parsed.require)
        return make_report(resolved.origin.id, output.names, checks, subject.notes)

"""`validate`: the gate on a file that anyone made."""

from pathlib import Path
from typing import Unpack

from ..core.errors import SourceError, system_errors_explained
from ..core.files import scratch_folder
from ..formats.file_names import all_shards
from ..formats.header_reader import read_header
from ..formats.output import Output, has_imatrix
from ..formats.quants import FILE_TYPES
from ..formats.report import Report
from ..validate.mapping.fused import fused_like
from ..validate.same_vocabulary import vocabulary_keys
from .blueprint import make_gate, try_mapping
from .job import open_job
from .options import GateOptions, PathLike, reject_unknown
from .verdicts import make_report, with_unreached

QUANT_NAMES = {file_type: name for name, file_type in FILE_TYPES.items()}


@system_errors_explained()
def validate(file: PathLike, source: PathLike, **options: Unpack[GateOptions]) -> Report:
    """Judge a GGUF file, or the split set that it belongs to. A failure is in the report, not raised."""
    reject_unknown(options, GateOptions)
    output, job = local_output(Path(file)), open_job(source, options)
    headers = output.headers()
    keys = vocabulary_keys(headers[0].metadata)
    with scratch_folder() as scratch, job.open_tokenizer() as tokenizer:
        gate = make_gate(job, tokenizer, scratch)
        checks, reason = gate.judge_vocabulary(output.paths[0]), "The file has no tensors."
        if any(header.tensors for header in headers):
            model, reason = try_mapping(job)
            if model:
                for name in model.weight_files:
                    job.files.fetch(name)
                checks += gate.judge_mapping(model, keys)
                model = fused_like(model, [tensor.name for header in headers for tensor in header.tensors])
            checks += gate.judge_outputs(model, keys, [output])
            checks += gate.judge_stopping([output], checks)
        return make_report(
            job.origin.id, output.names, gate.waived(with_unreached(checks, reason)), gate.notes
        )


def local_output(path: Path) -> Output:
    read_header(path)
    paths = tuple(path.with_name(name) for name in all_shards(path.name))
    if lost := [shard.name for shard in paths if not shard.is_file()]:
        raise SourceError(
            f"{path.name} is a shard, and {lost[0]} is not beside it.", "Get all of the shards."
        )
    header = read_header(paths[0])
    return Output(QUANT_NAMES.get(header.get("general.file_type"), "unknown"), paths, has_imatrix(header))

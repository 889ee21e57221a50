"""Putting one batch of quants on disk, with as little work as earlier releases allow."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ..convert.quantize.write import write_files
from ..core import events
from ..core.digests import digest_of, hash_file
from ..core.source import FolderFiles
from ..formats.header import Header, encode_header
from ..formats.manifest import FileEntry, Role
from ..formats.output import Output
from .blueprint import Blueprint, Files
from .importance import StoredMatrix
from .inputs import STAGES, Inputs
from .release import Release
from .reuse import RangeReader, derivations, find_stocks


@dataclass(frozen=True)
class Batch:
    """An output that is not under the scratch folder was already right where it stands."""

    outputs: tuple[Output, ...]
    entries: Mapping[Path, FileEntry]
    notes: tuple[str, ...]


def write_batch(
    blueprint: Blueprint,
    planned: Mapping[str, Files],
    inputs: Inputs,
    matrix: StoredMatrix | None,
    releases: Sequence[Release],
    scratch: Path,
) -> Batch:
    job, model = blueprint.job, blueprint.model
    if not model:
        return _write_vocab(planned, inputs, scratch)
    current = derivations(model)
    outputs, bases = [], {}
    digests: dict[Path, str] = {}
    headers: dict[Path, Header] = {}
    reuse: dict[tuple[Path, str], RangeReader] = {}
    for quant, files in planned.items():
        weighted = matrix.entry.sha256 if matrix and job.uses_imatrix(quant) else None
        bases[quant] = digest_of(inputs.weights, STAGES["tensors"], weighted)
        stock, folder = next(find_stocks(releases, quant, bases[quant]), None), scratch
        same = stock is not None and stock.equals(files, current)
        if stock and same and isinstance(stock.release.files, FolderFiles):
            folder = stock.release.files.folder
            digests |= {folder / entry.name: entry.sha256 for entry in stock.entries}
        else:
            existing = stock.tensors(current) if stock else {}
            for name, header in (stock.headers if stock and same else files).items():
                headers[scratch / name] = header
                found = {t.name: existing.get(replace(t, offset=0)) for t in header.tensors}
                reuse |= {(scratch / name, tensor): read for tensor, read in found.items() if read}
        outputs.append(Output(quant, tuple(folder / name for name in files), weighted is not None))
    notes: tuple[str, ...] = ()
    if headers:
        total = sum(len(header.tensors) for header in headers.values())
        if reuse:
            events.note(f"Reusing the bytes of {len(reuse)} of {total} tensors.")
        if len(reuse) < total:
            fetch_weights(blueprint)
        written = write_files(
            model,
            headers,
            threads=job.threads,
            kernels=job.options.get("kernels", "numba"),
            imatrix=matrix.matrix if matrix else None,
            reuse=reuse,
        )
        digests, notes = digests | dict(written.sha256), written.notes
    entries = {
        path: describe_file(path, digests[path], output.quant, inputs, basis=bases[output.quant])
        for output in outputs
        for path in output.paths
    }
    return Batch(tuple(outputs), entries, notes)


def fetch_weights(blueprint: Blueprint) -> None:
    for name in blueprint.model.weight_files if blueprint.model else ():
        blueprint.job.files.fetch(name)


def _write_vocab(planned: Mapping[str, Files], inputs: Inputs, scratch: Path) -> Batch:
    [(quant, files)] = planned.items()
    [(name, header)] = files.items()
    path = scratch / name
    path.write_bytes(encode_header(header))
    entry = describe_file(path, hash_file(path), quant, inputs, role="vocab")
    return Batch((Output(quant, (path,)),), {path: entry}, ())


def describe_file(
    path: Path, sha256: str, quant: str, inputs: Inputs, *, role: Role = "model", basis: str | None = None
) -> FileEntry:
    size = path.stat().st_size
    return FileEntry(
        name=path.name,
        role=role,
        size=size,
        basis=basis,
        sha256=sha256,
        quant=quant,
        inputs=inputs.of_quant(quant),
    )
